"""The registry of benchmarks by name, and the validation of their options."""

from cast_export.benchmarks.base import Benchmark
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.tasks.amber import Amber
from cast_export.benchmarks.tasks.chair import Chair
from cast_export.benchmarks.tasks.choice import Choice
from cast_export.benchmarks.tasks.closed import Closed, VqaRad
from cast_export.benchmarks.tasks.controls import Controls
from cast_export.benchmarks.tasks.gavie import Gavie
from cast_export.benchmarks.tasks.hallusion import Hallusion
from cast_export.benchmarks.tasks.mhumaneval import MHumanEval
from cast_export.benchmarks.tasks.mme import Mme
from cast_export.benchmarks.tasks.mmhal import MmHal
from cast_export.benchmarks.tasks.pope import Pope
from cast_export.errors import InputError

BENCHMARKS: dict[str, type[Benchmark]] = {
    "pope": Pope,
    "chair": Chair,
    "amber": Amber,
    "controls": Controls,
    "mme": Mme,
    "mmhal": MmHal,
    "hallusionbench": Hallusion,
    "gavie": Gavie,
    "mhumaneval": MHumanEval,
    "vqa-rad": VqaRad,
    "closed": Closed,
    "mmbench": Choice,
    "choice": Choice,
}
_ALIASES = {"mmhal-bench": "mmhal", "hallusion": "hallusionbench", "vqarad": "vqa-rad"}
_OPTION_DESCRIPTIONS = {
    "splits": "splits=NAME",
    "threshold_data": "threshold_data=PATH",
    "synonyms": "synonyms=FILE",
    "category": "category=NAME",
    "judge": "The judge at url=URL",
    "marks": "marks=FILE",
}


def find_benchmark(name: str) -> type[Benchmark]:
    """Return the class of the benchmark `name`, ignoring case and `_` for `-`."""
    key = name.lower().replace("_", "-")
    if (benchmark_class := BENCHMARKS.get(_ALIASES.get(key, key))) is None:
        raise InputError(f"There is no benchmark named {name}. Choose from {', '.join(BENCHMARKS)}.")
    return benchmark_class


def validate_options(benchmark_class: type[Benchmark], **options: object) -> None:
    """Raise `InputError` for any of `options` that is set and that `benchmark_class` would ignore."""
    for name, value in options.items():
        if value and name not in benchmark_class.supported_options:
            raise InputError(
                f"{_OPTION_DESCRIPTIONS[name]} does not apply to {benchmark_class.name}. Omit it."
            )


def read_benchmark[BenchmarkT: Benchmark](
    benchmark_class: type[BenchmarkT], inputs: BenchmarkInputs
) -> BenchmarkT:
    """Validate `inputs`, read the benchmark, and wrap its prompts if `inputs.prompt` has `{question}`."""
    name = benchmark_class.name
    if benchmark_class.requires_data and not inputs.data:
        raise InputError(f"{name} needs its data. Give data=PATH.")
    if inputs.data and not benchmark_class.requires_data:
        raise InputError(f"The {name} benchmark is built in. Omit data={inputs.data[0]}.")
    if inputs.samples is not None and inputs.samples < 1:
        raise InputError(f"samples={inputs.samples} selects no image. Give 1 or more.")
    if inputs.prompt_template and not benchmark_class.supports_prompt_template:
        raise InputError(
            f"prompt={inputs.prompt!r} must contain {{question}} for {name}, as in '{{question}} Be brief.'"
        )
    benchmark = benchmark_class.from_inputs(inputs)
    if inputs.prompt and not inputs.prompt_template:
        benchmark.items = tuple(
            item._replace(prompt=inputs.prompt.replace("{question}", item.prompt)) for item in benchmark.items
        )
    return benchmark
