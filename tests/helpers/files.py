"""Write test data files, and read scores."""

import json


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def get_first_arm_values(comparison):
    return {key: metric.values[comparison.arms[0]] for key, metric in comparison.metrics.items()}
