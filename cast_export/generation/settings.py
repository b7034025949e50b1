"""The decoding settings that a model ships: its stop tokens and its repetition penalty."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GenerationConfig

from cast_export.architectures.config import read_json
from cast_export.errors import InputError
from cast_export.generation.prompts import PromptEncoder


@dataclass(frozen=True)
class GenerationSettings:
    eos_token_ids: frozenset[int]
    repetition_penalty: float

    @property
    def key(self) -> tuple[list[int], float]:
        """These settings as part of a cache key."""
        return sorted(self.eos_token_ids), self.repetition_penalty


def read_generation_settings(directory: Path, prompt_encoder: PromptEncoder) -> GenerationSettings:
    """Return the settings of the checkpoint or ONNX export in `directory`.

    As in transformers, the model config supplies them if there is no generation config. It also supplies the
    stop tokens if the generation config has none. The end-of-turn tokens of `prompt_encoder` always stop.
    """
    model_fields = GenerationConfig.from_model_config(read_json(directory / "config.json")).to_dict()
    path = directory / "generation_config.json"
    fields = read_json(path) if path.is_file() else model_fields
    eos_token_ids = _list_eos_token_ids(fields) or _list_eos_token_ids(model_fields)
    penalty = fields.get("repetition_penalty")
    if penalty is not None and not (isinstance(penalty, int | float) and 0 < penalty < np.inf):
        raise InputError(
            f"The model's generation config has a `repetition_penalty` of {penalty!r}. "
            "Set it to a positive number; 1 disables the penalty."
        )
    return GenerationSettings(
        frozenset(eos_token_ids) | prompt_encoder.find_end_of_turn_ids(), float(penalty or 1)
    )


def _list_eos_token_ids(fields: Mapping[str, Any]) -> list[int]:
    return [token for token in np.ravel(fields.get("eos_token_id", [])).tolist() if token is not None]
