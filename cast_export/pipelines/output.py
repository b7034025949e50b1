"""A model directory: the result object that describes it, and the metadata files that complete it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.calibration.train_set import remove_private_metadata
from cast_export.calibration.verdict import compute_verdict
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, Record
from cast_export.report import REPORT_FILE, write_card, write_report
from cast_export.report.context import ReportContext, format_effect
from cast_export.report.page import CaptionExample

if TYPE_CHECKING:
    from cast_export.verification.result import Verification


@dataclass(frozen=True)
class Output:
    """The result of `bake`, `fold` and `export_onnx`.

    Attributes:
        folder: The model directory.
        record: The content of its cast/record.json.
        plan: The plan that is folded into it. All zeros for an unsteered export.
        verification: The comparison with hook steering. None after `fold`, except for a LoRA.
        onnx: The export that `bake` wrote beside it, if any.
        review: The directory with the example captions and the detector's labels, if any.
    """

    folder: Path
    record: Record
    plan: Plan
    verification: Verification | None = None
    onnx: Output | None = None
    review: Path | None = None

    @property
    def verdict(self) -> str:
        """The outcome of the plan's check: "better", "inconclusive" or "worse". Without one, "unsteered"."""
        return compute_verdict(self.plan).outcome if self.record.is_steered else "unsteered"

    def as_dict(self) -> dict[str, Any]:
        """Return the result as a JSON object."""
        return {
            **compute_verdict(self.plan).as_dict(),
            "verdict": self.verdict,
            "folder": str(self.folder),
            **asdict(self.record),
            "steered_heads": self.plan.steered_head_count,
            "recipe": self.plan.metadata.get("recipe"),
            "effect": self.plan.metadata.get("effect"),
            "onnx": self.onnx and self.onnx.as_dict(),
            "review": self.review and str(self.review),
        }

    def summary(self) -> str:
        """Return the verdict, the check's tables and the written directories, for a terminal."""
        if not self.record.is_steered:
            return self._describe_directory()
        outputs = [self, self.onnx] if self.onnx else [self]
        return "\n\n".join(
            [format_effect(self.plan, self.record), *(output._describe_directory() for output in outputs)]
        )

    def _describe_directory(self) -> str:
        directory, head_count = str(self.folder), self.plan.strengths.size
        if self.record.kind == "onnx":
            usage = f"from cast_export.onnx.runtime import OnnxModel; OnnxModel({directory!r})"
        elif self.record.kind == "lora":
            usage = f"peft.PeftModel.from_pretrained(base_model, {directory!r})"
        else:
            usage = f"AutoModelForImageTextToText.from_pretrained({directory!r})"
        is_steered = self.record.is_steered
        steering = (
            f"{self.plan.steered_head_count} of {head_count} heads steered" if is_steered else "no steering"
        )
        lines = [
            f"Wrote {directory}, with {steering}.",
            self.verification.summary()
            if self.verification
            else "Not verified yet: run `cast-export verify`.",
            *ReportContext(self.record, self.plan).warnings,
            f"Report: {self.folder / REPORT_FILE}" if is_steered else None,
            f"Example captions and detected labels, not for upload: {self.review}" if self.review else None,
            f"Load it: {usage}",
        ]
        return "\n".join(filter(None, lines)).replace("\n", "\n  ")


def write_metadata(output: Output, staged_directory: Path, examples: Sequence[CaptionExample] = ()) -> Output:
    """Write the record, plan, model card and report, and return a copy of `output` with that record.

    Args:
        output: The model to describe. If its verification failed, `CheckFailed` is raised before any write.
        staged_directory: The staged copy of `output.folder`, which already holds the weights.
        examples: Images and captions to embed in the report.
    """
    from cast_export.checkpoints.auxiliary_files import scrub_local_paths

    record = replace(output.record, details=scrub_local_paths(output.record.details))
    if output.verification:
        output.verification.require_passed(output.folder.name)
        record = replace(record, verification=output.verification.as_dict())
    record.save(staged_directory)
    public_plan = remove_private_metadata(output.plan)
    public_plan = replace(public_plan, metadata=scrub_local_paths(public_plan.metadata))
    public_plan.write(staged_directory / PLAN_FILE)
    write_card(staged_directory, record, public_plan)
    if record.is_steered:
        write_report(staged_directory, record, public_plan, examples)
    return replace(output, record=record)
