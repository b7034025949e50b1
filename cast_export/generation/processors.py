"""Load a model's processor, whether or not torch is installed."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from transformers import (
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoProcessor,
    is_torchvision_available,
)

from cast_export.architectures.config import read_json
from cast_export.architectures.source import ModelSource
from cast_export.architectures.transformers_compat import VideoProcessorMixin
from cast_export.checkpoints.chat_template import apply_template_args
from cast_export.errors import InputError
from cast_export.generation.processor_args import require_known_args

_VOCABULARY_PATTERNS = ("tokenizer.json", "tekken.json", "merges.txt", "vocab.txt", "*.model", "*.tiktoken")
_JSON_PATTERNS = ("*token*.json", "*processor*.json", "chat_template.json", "vocab.json")


def load_processor(source: ModelSource, processor_args: Mapping[str, Any]) -> Any:
    """Load the processor of `source`, with thinking off unless `processor_args` turns it on.

    Args:
        source: A checkpoint or an ONNX export.
        processor_args: Processor settings and chat template variables. Unknown names are rejected.
    """
    _require_tokenizer_files(source)
    keywords = deepcopy(dict(processor_args))  # Qwen's image processor changes `size` in place
    try:
        if is_torchvision_available():
            processor = AutoProcessor.from_pretrained(
                source.directory, trust_remote_code=source.trust_remote_code, **keywords
            )
        else:
            processor = _load_without_video(source, keywords)
    except Exception as error:  # the tokenizers library raises the base class
        for pattern in _JSON_PATTERNS:
            for path in source.directory.glob(pattern):
                read_json(path)  # names a damaged file, which transformers does not
        raise InputError(
            f"Cannot load the processor or the tokenizer of {source.name}: {error}. "
            "Check their files and any processor_args=OPTIONS."
        ) from error
    if not hasattr(processor, "image_processor"):
        raise InputError(
            f"{source.name} has no image processor. Add preprocessor_config.json to its directory."
        )
    _require_image_token(source, processor)
    require_known_args(processor, processor_args)
    apply_template_args(processor, processor_args)
    tokenizer = processor.tokenizer
    if tokenizer.pad_token in (None, *map(str, processor.all_special_multimodal_tokens)):
        # `PromptEncoder` replaces the padding ids, so the choice affects no output.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return processor


def _require_tokenizer_files(source: ModelSource) -> None:
    """Without a vocabulary file, transformers builds an empty tokenizer and reports nothing."""
    if not any(path.is_file() for pattern in _VOCABULARY_PATTERNS for path in source.directory.glob(pattern)):
        raise InputError(
            f"{source.name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into its "
            "directory, from the model that it was fine-tuned from."
        )


def _require_image_token(source: ModelSource, processor: Any) -> None:
    image_token, tokenizer = getattr(processor, "image_token", None), processor.tokenizer
    if image_token and tokenizer.convert_tokens_to_ids(str(image_token)) in (None, tokenizer.unk_token_id):
        raise InputError(
            f"The tokenizer of {source.name} has no image token {image_token}. Copy tokenizer.json and "
            "tokenizer_config.json into its directory, from the model that it was fine-tuned from."
        )


def _load_without_video(source: ModelSource, processor_args: Mapping[str, Any]) -> Any:
    """Load the processor with a placeholder video processor.

    Qwen-VL, InternVL and SmolVLM2 require a video processor, and every real one needs torchvision.
    """
    processor_class: Any = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(source.directory))]

    class ImageOnlyProcessor(processor_class):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return (
                None if name == "video_processor" else super().check_argument_for_proper_class(name, argument)
            )

    return ImageOnlyProcessor.from_pretrained(
        source.directory, video_processor=VideoProcessorMixin(num_frames=None, fps=None), **processor_args
    )
