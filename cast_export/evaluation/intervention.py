"""What a model variant changes in its checkpoint's inference."""

from dataclasses import dataclass

from cast_export.inference.generation import DecoderFactory, start_decoding
from cast_export.plan import Plan


@dataclass(frozen=True)
class Intervention:
    """The fields other than `note` are those of `TorchGenerator`. None may keep a loaded model alive."""

    plan: Plan | None = None
    decoder_factory: DecoderFactory = start_decoding
    decoder_key: str = ""
    decoder_encodes_images: bool = False
    note: str | None = None  # reported under the table
