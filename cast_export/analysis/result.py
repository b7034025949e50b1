"""The return value of `analyze`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PROMPT_LABELS = {"caption": "A caption query", "control": "Another question"}


@dataclass(frozen=True)
class AnalysisResult:
    """The output directory (`folder`) and the content of its analysis.json (`numbers`)."""

    folder: Path
    numbers: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return self.numbers | {"folder": str(self.folder)}

    def summary(self) -> str:
        lines = [
            f"{_PROMPT_LABELS[name]} raises image attention in {rates['share_of_heads_rising']:.0%} "
            f"of heads, and in {rates['layers_rising']} of {len(rates['by_layer'])} layers."
            for name, rates in self.numbers["change_rate"].items()
        ]
        lines.append(f"Logistic probes choose {self.numbers['overlap']['logistic']:.0%} of the SVM's heads.")
        return "\n".join([*lines, f"The figures and analysis.json are in {self.folder}"])
