"""The steps of a bake that follow calibration: write the checkpoint, verify it, and export it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from cast_export.architectures.source import ModelSource, register_base_model
from cast_export.options import OutputOptions
from cast_export.pipelines.exporting import write_export
from cast_export.pipelines.output import Output, write_metadata
from cast_export.plan import Plan
from cast_export.record import Record
from cast_export.report.page import CaptionExample

if TYPE_CHECKING:
    from cast_export.folding import Route
    from cast_export.verification.verifier import Verifier


@dataclass(frozen=True)
class CheckpointJob:
    """Where and how to write a checkpoint.

    Attributes:
        source: The base model, in transformers' native format.
        route: The fold route.
        fallback_route: The exact route to take if `route` is too far from constant hooks.
        fallback_reason: Why `route` replaced the default route, if it did.
        options: What to write.
        device: The device to verify on.
        staged_directories: By record kind. Empty except on the main process.
    """

    source: ModelSource
    route: Route
    fallback_route: Route | None
    options: OutputOptions
    device: str
    staged_directories: dict[str, Path]
    fallback_reason: str | None = None

    def write_weights(self, plan: Plan) -> tuple[Output, Verifier]:
        """Fold `plan` into the staged directory, and verify it. The verification may have failed."""
        from cast_export.folding import write_checkpoint
        from cast_export.verification.verifier import Verifier

        directory, staged_directory = self.options.directory, self.staged_directories["checkpoint"]
        if self.fallback_reason:
            shutil.rmtree(staged_directory)
            staged_directory.mkdir()
        details = write_checkpoint(self.source, self.route, plan, staged_directory)
        if self.fallback_reason:
            details["fallback_reason"] = self.fallback_reason
        verifier = Verifier(
            self.source, self.route.family, plan, self.device, for_onnx=self.options.export_onnx
        )
        baked_source = replace(self.source, name=directory.name, directory=staged_directory, revision=None)
        record = Record("checkpoint", register_base_model(self.source), details)
        return Output(directory, record, plan, verifier.verify_checkpoint(baked_source)), verifier

    def find_fallback_reason(self, output: Output) -> str | None:
        """Return why `output`, from `write_weights`, must be written by `fallback_route`, or None."""
        assert self.fallback_route and output.verification and output.verification.approximation
        prefix = f"The exact {self.fallback_route.name} route was taken, because the weight route"
        if output.verification.approximation.exceeds_limit:
            return (
                f"{prefix} is too approximate for this model. {output.verification.approximation.describe()}"
            )
        if reason := output.verification.failure_reason:
            return f"{prefix} failed verification: {reason}"
        return None

    def with_fallback_route(self, reason: str) -> Self:
        assert self.fallback_route
        return replace(self, route=self.fallback_route, fallback_route=None, fallback_reason=reason)

    def complete_output(
        self, output: Output, verifier: Verifier, examples: Sequence[CaptionExample]
    ) -> Output:
        """Write the metadata of `output`, if it passed verification, and any requested ONNX export."""
        options, staged_directory = self.options, self.staged_directories["checkpoint"]
        examples = examples if options.embed_examples else []
        output = write_metadata(output, staged_directory, examples)
        if not options.export_onnx:
            return output
        export = write_export(
            staged_directory,
            self.staged_directories["onnx"],
            options.onnx_directory,
            verifier,
            options.onnx_precisions,
            examples=examples,
        )
        return replace(output, onnx=export)
