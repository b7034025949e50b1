"""Reject processor arguments that transformers would ignore."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from cast_export.checkpoints.chat_template import get_chat_template, list_template_variables
from cast_export.errors import InputError

# Each setting is read only while its switch is on.
_SWITCHES = {
    **dict.fromkeys(("size", "min_pixels", "max_pixels"), "do_resize"),
    **dict.fromkeys(("image_mean", "image_std"), "do_normalize"),
    **dict.fromkeys(("min_patches", "max_patches"), "crop_to_patches"),
    "crop_size": "do_center_crop",
    "rescale_factor": "do_rescale",
    "pad_size": "do_pad",
}
# Every image processor accepts these, whether or not it implements the step.
_OPTIONAL_STEP_SETTINGS = ("do_center_crop", "crop_size", "do_pad", "pad_size")


def require_known_args(processor: Any, processor_args: Mapping[str, Any]) -> None:
    """Raise `InputError` unless each of `processor_args` is a processor setting or a template variable."""
    image_processor = processor.image_processor
    variables = list_template_variables(get_chat_template(processor))
    known_names = {*vars(processor), *vars(image_processor), *image_processor.valid_kwargs.__annotations__}
    if unknown_names := sorted(processor_args.keys() - known_names - variables):
        raise InputError(
            f"The processor has no setting {unknown_names[0]}, and its chat template has no such variable. "
            f"It takes: {', '.join(sorted({*image_processor.to_dict(), *variables}))}."
        )


def require_effective_args(processor: Any, processor_args: Mapping[str, Any]) -> None:
    """Raise `InputError` if one of `processor_args`, with which `processor` was loaded, has no effect."""
    for name, value in processor_args.items():
        if reason := _explain_no_effect(processor, name, value):
            raise InputError(f"The processor setting `{name}` has no effect: {reason}.")


def _explain_no_effect(processor: Any, name: str, value: Any) -> str | None:
    image_processor = processor.image_processor
    # The processor passes these to its image processor at every call.
    call_settings = getattr(processor, "images_kwargs", {}) | getattr(
        processor.valid_processor_kwargs, "_defaults", {}
    ).get("images_kwargs", {})
    if name in call_settings and not _is_same_value(value, call_settings[name]):
        return f"{type(processor).__name__} always uses {call_settings[name]!r}. Leave it out"
    settings = image_processor.to_dict() | call_settings
    if name in settings and not _is_same_value(value, settings[name]):
        has_pixel_limits = name == "size" and "max_pixels" in image_processor.valid_kwargs.__annotations__
        remedy = "Set min_pixels and max_pixels, which override it" if has_pixel_limits else "Leave it out"
        return f"the processor uses {settings[name]!r}. {remedy}"
    step_parameters = inspect.signature(image_processor._preprocess).parameters
    if name in _OPTIONAL_STEP_SETTINGS and value and name not in step_parameters:
        return f"{type(image_processor).__name__} does not have that step. Leave it out"
    switch = _SWITCHES.get(name)
    if switch in step_parameters and not settings.get(switch):
        return f"`{switch}` is off. Turn that on too, or leave `{name}` out"
    return None


def _is_same_value(requested: Any, actual: Any) -> bool:
    """Compare as JSON. The processor expands a number or a pair into a size dictionary."""
    requested, actual = json.loads(json.dumps([requested, actual], default=str))
    if not isinstance(actual, dict):
        return requested == actual
    if isinstance(requested, dict):
        return all(actual.get(key) == value for key, value in requested.items())
    return all(
        edge in actual.values() for edge in (requested if isinstance(requested, list) else [requested])
    )
