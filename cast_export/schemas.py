"""Schemas of stored plan metadata and records. An alias is the key on disk, and must never change."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cast_export.errors import InputError


class StoredModel(BaseModel):
    """A JSON object in a stored file. Unknown keys are preserved, and absent ones stay absent."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        validate_by_name=True,
        serialize_by_alias=True,
        protected_namespaces=(),
        defer_build=True,
        ser_json_inf_nan="constants",
    )

    @classmethod
    def from_dict(cls, fields: object, description: str) -> Self:
        """Validate stored `fields`. An `InputError` names `description` and the first invalid key."""
        try:
            # By alias only: a user's own key, such as "dataset", may equal a field's name.
            return cls.model_validate(fields, by_name=False)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise InputError(
                f"{description} is invalid at {key!r}: {first_error['msg']}. Write it again."
            ) from error

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class BaseModelInfo(StoredModel):
    """A base model: a Hub id and commit, or a directory name and the key of its path in the local cache."""

    name: str = "an unnamed model"
    revision: str | None = None
    local_key: str | None = None


class Recipe(StoredModel):
    name: str | None = Field(default=None, alias="recipe")
    alpha: int | float | None = None
    top_k: int | float | None = None
    caution: int | float | None = None
    layers: tuple[int, int] | None = None
    scale: float = 1.0


class DatasetInfo(StoredModel):
    name: str = "unnamed data"
    sample_count: int = Field(default=0, alias="samples")
    fingerprint: str | None = None
    label_source: str | None = Field(default=None, alias="labels")


class GridResult(StoredModel):
    alpha: float
    top_k: int
    accuracy: float


class DivergenceResult(StoredModel):
    kl_divergence: float = Field(alias="divergence")
    limit: float


class ValidationResult(StoredModel):
    """Held-out comparison of a plan with its base model, stored as `metadata["effect"]`."""

    plan_key: str | None = Field(default=None, alias="plan")
    gates_key: str | None = Field(default=None, alias="gates")  # None if measured with constant hooks
    dataset_name: str = Field(default="unnamed data", alias="data")
    image_count: int = Field(default=0, alias="images")
    builtin_image_count: int = Field(default=0, alias="builtin_images")
    may_overlap_train_set: bool = Field(default=False, alias="may_overlap")
    caption_prompts: tuple[str, ...] = ()
    max_new_tokens: int | None = None
    comparisons: dict[str, dict[str, Any] | None] = {}  # by benchmark; `Comparison` is their schema
    divergence: DivergenceResult | None = Field(default=None, alias="drift")
    regressions: tuple[str, ...] = Field(default=(), alias="problems")


class FailedCheck(StoredModel):
    strengths: list[list[float]]  # [layer_count, head_count]
    regressions: tuple[str, ...] = Field(alias="problems")


class PlanMetadata(StoredModel):
    """The `cast` header of a plan file."""

    base: BaseModelInfo | None = None
    weight_signature: list[list[float]] | None = None
    weight_fingerprint: dict[str, str | list[str]] | None = None
    recipe: Recipe = Field(default_factory=Recipe)
    processor_args: dict[str, Any] = {}
    dtype: str | None = None
    caption_queries: tuple[str, ...] = ()
    probe: str | None = None
    seed: int | None = None
    dataset: DatasetInfo | None = Field(default=None, alias="data")
    train_id_hashes: tuple[str, ...] = Field(default=(), alias="learnt_from")
    grid: tuple[GridResult, ...] = ()
    validation: ValidationResult | None = Field(default=None, alias="effect")
    failed_checks: tuple[FailedCheck, ...] = Field(default=(), alias="stopped")


class ModelDetails(StoredModel):
    license: dict[str, Any] | None = Field(default=None, alias="licence")  # fields of the Hub's model card


class FoldSummary(ModelDetails):
    """The `details` of a checkpoint's or a LoRA's record."""

    family: str | None = None
    route: str | None = None
    is_exact: bool = Field(default=True, alias="exact")
    method: str | None = None
    cost: str | None = None
    added_parameter_count: int = Field(default=0, alias="added_parameters")
    cache_ratio: float = 1.0
    runtimes: dict[str, str] = {}
    runtime_notes: dict[str, str] = {}
    warning: str | None = None
    fallback_reason: str | None = None  # why `bake` did not take the default route


class ExportSummary(ModelDetails):
    """The `details` of an ONNX export's record."""

    precision: str = "fp32"  # the first of `precisions`
    precisions: tuple[str, ...] = ()  # version 0.1.0 wrote one precision, and omits the key
    is_steered: bool = Field(default=True, alias="steered")
    fused: bool = True
    opset: int | None = None
    graph_bytes: int | None = None

    @property
    def all_precisions(self) -> tuple[str, ...]:
        return self.precisions or (self.precision,)


class RunSummary(StoredModel):
    """The `details` of an `eval` run's record."""

    benchmark: str
    files: tuple[str, ...]
    dataset_names: tuple[str, ...] = Field(default=(), alias="data")
    sample_count: int | None = Field(default=None, alias="samples")
    # Version 1 records omit the key. They took the first images, and asked about labels as spelled.
    data_version: int = 1
    seed: int = 0
    splits: tuple[str, ...] = ()
    category: str | None = None
    prompt: str | None = None
    decoding: dict[str, Any] = {}


class BoundSummary(StoredModel):
    label: str
    error: float
    limit: float


class Approximation(StoredModel):
    """The KL divergence from constant hooks, as a fraction of the base model's, on unseen inputs."""

    images: float
    long_text: float
    limit: float

    @property
    def exceeds_limit(self) -> bool:
        return not max(self.images, self.long_text) <= self.limit

    def describe(self) -> str:
        return (
            f"Its KL divergence from constant steering is {self.images:.1%} of the base model's on images, "
            f"and {self.long_text:.1%} on long text (limit {self.limit:.0%})."
        )


class VerificationSummary(StoredModel):
    """The `verification` of a record."""

    passed: bool
    runtime: str | None = None
    dtype: str | None = None
    max_error: float | None = None
    unsteered_error: float | None = None
    tolerance: float | None = None
    kl_divergence: float | None = Field(default=None, alias="divergence")
    unsteered_kl_divergence: float | None = Field(default=None, alias="unsteered_divergence")
    step_count: int | None = Field(default=None, alias="greedy_tokens")
    top_token_agreement: float | None = None
    bounds: dict[str, BoundSummary] = {}
    approximation: Approximation | None = None  # only for the weight route and the LoRA
    other_precisions: tuple[VerificationSummary, ...] = ()  # only for an export with several


RecordKind = Literal["checkpoint", "lora", "onnx", "answers", "analysis", "review"]


class RecordSchema(StoredModel):
    """`cast/record.json`. `DETAILS_SCHEMAS` has the schema of `details` for each `kind`."""

    kind: RecordKind
    base: BaseModelInfo = Field(default_factory=BaseModelInfo)
    details: dict[str, Any] = {}
    verification: VerificationSummary | None = None
    versions: dict[str, str] = {}
    format_version: int


DETAILS_SCHEMAS: dict[str, type[StoredModel]] = {
    "checkpoint": FoldSummary,
    "lora": FoldSummary,
    "onnx": ExportSummary,
    "answers": RunSummary,
}
