"""Measure the peak memory of taking 500 samples from a synthetic COCO file of train2017's proportions."""

import json
import random

from bench.measurement import make_temp_directory, measure_call, print_header, print_row, run_isolated

IMAGE_COUNT = 100_000
ANNOTATIONS_PER_IMAGE = 7
POLYGON_COORDINATE_COUNT = 60
SAMPLE_COUNT = 500


def write_dataset(directory):
    from PIL import Image

    rng = random.Random(0)
    images = [
        {"id": index, "file_name": f"{index:012}.jpg", "width": 640, "height": 480}
        for index in range(IMAGE_COUNT)
    ]
    for image in images[:SAMPLE_COUNT]:
        Image.effect_noise((64, 48), 50).save(directory / image["file_name"])
    polygons = [[round(rng.uniform(0, 480), 2) for _ in range(POLYGON_COORDINATE_COUNT)] for _ in range(1000)]
    annotations = [
        {
            "segmentation": [polygon := rng.choice(polygons)],
            "area": rng.random() * 1e4,
            "iscrowd": 0,
            "image_id": index % IMAGE_COUNT,
            "bbox": polygon[:4],
            "category_id": rng.randrange(3),
            "id": index,
        }
        for index in range(IMAGE_COUNT * ANNOTATIONS_PER_IMAGE)
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(("cat", "dog", "person"))]
    path = directory / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def count_samples(path):
    from cast_export.datasets import read_dataset

    return len(read_dataset(path, samples=SAMPLE_COUNT).samples)


def count_loaded_images(path):
    return len(json.loads(path.read_bytes())["images"])


def main():
    with make_temp_directory() as directory:
        path = run_isolated(write_dataset, directory)
        print_header(f"{IMAGE_COUNT:,} images, {path.stat().st_size / 1e6:.0f} MB", "Seconds", "Peak GB")
        for name, job in (("`read_dataset`", count_samples), ("`json.loads` alone", count_loaded_images)):
            measurement = run_isolated(measure_call, job, path)
            print_row(name, f"{measurement.seconds:.1f}", f"{measurement.peak_memory_gb:.2f}")


if __name__ == "__main__":
    main()
