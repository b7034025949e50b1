"""Fold a random plan into every image-text-to-text model type, and write docs/families-table.md.

Run as `python -m scripts.families_table`.
"""

import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from cast_export.architectures import detect_family, identify_family
from cast_export.architectures.layout import build_meta_model
from cast_export.architectures.source import resolve_model_source
from cast_export.architectures.transformers_compat import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from cast_export.errors import InputError
from cast_export.folding.routes.base import OTHER_RUNTIMES
from cast_export.schemas import FoldSummary
from scripts.miniatures import build_miniature_config, compute_miniature_logits
from tests.helpers.folding import (
    TOLERANCE,
    decode_logits,
    fold_random_plan,
    load_with_transformers,
    make_padded_batch,
    measure_hook_distances,
)
from tests.helpers.tiny_models import (
    TINY_FAMILIES,
    add_random_gates,
    build_tiny_model,
    make_random_plan,
    randomize_weights,
)

PAGE = Path(__file__).parents[1] / "docs" / "families-table.md"
REAL_MODELS = {
    "idefics3": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
}
REAL_TOLERANCE = 1e-3
MAX_PARAMETERS = 150_000_000
_PAGE_TEMPLATE = """# Every image-text-to-text model type

Written by `python -m scripts.families_table` with transformers {version}; do not edit.
Of {total} types, **{folded} fold**: {exact} exactly and {approximate} by the approximate weight route.
{refused} are refused, and {untried} could not be tried. [Families](families.md) explains the routes.

Each folded type took a random plan by its default route, and was reloaded with stock `from_pretrained`. The
error is the largest float32 logit difference from hook steering; the effect is the same for the unsteered
model. The weight route is compared with gated hooks, under random gates. Its distance from constant steering
depends on the model, and `verify` measures it.

- **real weights** and **tiny, images**: a padded batch with images, then cached decoding.
- **tiny, forward**: the type's default config, shrunk, in one forward pass on text (and a random image, if it
  requires one). This proves the fold, not calibration. A published model with another decoder may take
  another route: ask `cast-export inspect`. `shieldgemma2` was saved under its module names, since
  transformers does not reload the keys that it writes for that type by default.

The runtime columns are read from each runtime's source, and this script does not run them. They apply only if
the runtime supports the base model.

| Verdict | The baked model |
|---|---|
| keeps | loads and is steered |
| limited | is steered, with limits that `inspect` names |
| drops | loads and loses the steering |
| fails | does not load |
| unchecked | was not checked against that runtime's source |

| Type | Ran on | Default route | Steering | Error | Effect | {runtimes} |
|---|---|---|---|---|---|---|---|---|
{folded_rows}
## Types that did not fold

| Type | Outcome | Reason |
|---|---|---|
{other_rows}"""


class MiniatureError(Exception):
    """No working miniature could be made, which says nothing about the fold."""


def make_gated_plan(model):
    """Return a random plan with gates, so that `select_route` returns the route that `bake` would take."""
    return add_random_gates(make_random_plan(identify_family(resolve_model_source(model))))


def fold_with_images(base, baked, plan):
    family, plan, summary = fold_random_plan(base, baked, plan)
    inputs = make_padded_batch(baked, family)
    directory = resolve_model_source(base).directory
    return summary, *measure_hook_distances(
        directory, baked, plan, lambda model: decode_logits(model, inputs)
    )


def fold_real_weights(name, directory):
    plan = make_gated_plan(name)
    weak_plan = replace(
        plan, shifts=plan.shifts / 10, metadata={"processor_args": {"do_image_splitting": False}}
    )
    return fold_with_images(name, directory / "baked", weak_plan)


def fold_tiny_model(model_type, directory):
    base = build_tiny_model(model_type, directory / "base")
    return fold_with_images(base, directory / "baked", make_gated_plan(base))


def require_full_size_layout(model_type):
    """Raise `InputError` if the type's default config is refused, since shrinking it can hide the reason."""
    try:
        model = build_meta_model(transformers.AutoConfig.for_model(model_type))
    except Exception:  # some defaults do not build without the miniature's repairs
        return
    detect_family(model)


def fold_miniature(model_type, directory):
    require_full_size_layout(model_type)
    base, baked = directory / model_type, directory / "baked"
    try:
        config = build_miniature_config(model_type)
        parameter_count = build_meta_model(config).num_parameters()
    except Exception as error:
        raise MiniatureError("transformers does not build its shrunk default config") from error
    config.save_pretrained(base)
    plan = make_gated_plan(base)  # a refusal needs no weights
    if parameter_count > MAX_PARAMETERS:
        raise MiniatureError("its default config does not shrink enough")
    torch.manual_seed(0)
    model = randomize_weights(transformers.AutoModelForImageTextToText.from_config(config))
    # transformers cannot reload this type from its original key layout.
    model.save_pretrained(base, save_original_format=model_type != "shieldgemma2")
    try:
        compute_miniature_logits(load_with_transformers(base))
    except Exception as error:
        raise MiniatureError("the unsteered miniature does not reload and run") from error
    _, _, summary = fold_random_plan(base, baked, plan)
    return summary, *measure_hook_distances(base, baked, plan, compute_miniature_logits)


def try_type(model_type, directory):
    """Return the outcome (exact, approximate, refused or untried), and the table's cells."""
    try:
        if model_type in REAL_MODELS:
            test_level, result = "real weights", fold_real_weights(REAL_MODELS[model_type], directory)
        elif model_type in TINY_FAMILIES:
            test_level, result = "tiny, images", fold_tiny_model(model_type, directory)
        else:
            test_level, result = "tiny, forward", fold_miniature(model_type, directory)
    except MiniatureError as reason:
        return "untried", ["not tried", str(reason)]
    except InputError as refusal:
        return "refused", ["refused", str(refusal).partition(". ")[0]]
    summary, error, effect = FoldSummary.from_dict(result[0], model_type), *result[1:]
    tolerance = REAL_TOLERANCE if model_type in REAL_MODELS else TOLERANCE
    if not error < tolerance < effect / 100:
        sys.exit(
            f"{model_type} folds wrongly by {summary.route}: the error is {error:.1e} and the effect "
            f"{effect:.1e}."
        )
    outcome = "exact" if summary.is_exact else "approximate"
    verdicts = [summary.runtimes[runtime] for runtime in OTHER_RUNTIMES]
    return outcome, [test_level, f"`{summary.route}`", outcome, f"{error:.0e}", f"{effect:.1f}", *verdicts]


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts, folded_rows, other_rows = Counter(exact=0, approximate=0, refused=0, untried=0), [], []
    for model_type in sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        with tempfile.TemporaryDirectory() as directory:
            outcome, cells = try_type(model_type, Path(directory))
        counts[outcome] += 1
        row = f"| `{model_type}` | {' | '.join(cells)} |\n"
        (folded_rows if outcome in ("exact", "approximate") else other_rows).append(row)
        print(row, end="", flush=True)
    page = _PAGE_TEMPLATE.format(
        version=transformers.__version__,
        total=counts.total(),
        folded=len(folded_rows),
        runtimes=" | ".join(OTHER_RUNTIMES),
        folded_rows="".join(folded_rows),
        other_rows="".join(other_rows),
        **counts,
    )
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
