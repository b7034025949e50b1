"""Generate one completion from a checkpoint or an ONNX export."""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import ModelSource, find_base_model, resolve_model_source
from cast_export.datasets.chat_messages import make_user_message, read_conversation
from cast_export.dialogue import Conversation, Decoding
from cast_export.errors import InputError
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.record import PLAN_FILE, Record, is_onnx_directory, require_onnx_for_precision

if TYPE_CHECKING:
    from cast_export.inference.model import Model

logger = logging.getLogger(__name__)


def generate(
    model: str | Path,
    prompt: str | Sequence[Mapping[str, Any]],
    image: Any = None,
    *,
    system: str | None = None,
    compare: bool = False,
    base: str | Path | None = None,
    max_new_tokens: int = Decoding.max_new_tokens,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    precision: str | None = None,
    processor_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> str | dict[str, str]:
    """Return the model's completion of `prompt`, or with `compare`, `{"base": ..., "steered": ...}`.

    Args:
        model: A Hub id, a checkpoint directory or an ONNX export.
        prompt: The user message, or a list of messages in transformers' chat format.
        image: A path, encoded bytes or a PIL image; a list of these; or None for a text-only prompt.
        system: The system prompt.
        compare: Whether to run the base model too, with the same settings.
        base: For `compare`, the base model's Hub id or directory, if it has moved since the bake.
        max_new_tokens: The maximum completion length, in tokens.
        temperature: The sampling temperature. 0 decodes greedily.
        top_p: The nucleus probability mass when sampling.
        seed: The sampling seed.
        device: A torch device or `auto`. For an ONNX export, the `provider` of `OnnxModel`.
        dtype: `auto`, `float32`, `bfloat16` or `float16`. An ONNX export runs at its own precision.
        precision: Which of an ONNX export's precisions to run. The default suits the device.
        processor_args: Overrides of the processor's settings and of the chat template's variables.
        revision: A Hub branch, tag or commit.
        adapter: A custom adapter file. An ONNX export already stores its adapter's prompt template.
        trust_remote_code: Whether the model's own Python code may run.
    """
    streams = stream_completions(
        model,
        make_conversation(prompt, image, system),
        Decoding(max_new_tokens, temperature, top_p, seed),
        SourceOptions(revision, adapter, trust_remote_code),
        RuntimeOptions(device, dtype, processor_args or {}, precision),
        compare=compare,
        base=base,
    )
    texts = {label: "".join(chunks).strip() for label, chunks in streams.items()}
    return texts if compare else texts["steered"]


def make_conversation(
    prompt: str | Sequence[Mapping[str, Any]], image: Any, system: str | None
) -> Conversation:
    """Return the conversation that these arguments of `generate` describe."""
    images = [] if image is None else image if isinstance(image, list | tuple) else [image]
    if isinstance(prompt, str):
        system_messages = [{"role": "system", "content": system}] if system else []
        return read_conversation([*system_messages, make_user_message(prompt, images)])
    if images or system:
        raise InputError("`prompt` is a list of messages. Put `image` and `system` into those messages.")
    return read_conversation(prompt)


def stream_completions(
    model: str | Path,
    conversation: Conversation,
    decoding: Decoding,
    source_options: SourceOptions,
    runtime_options: RuntimeOptions,
    *,
    compare: bool,
    base: str | Path | None,
) -> dict[str, Iterator[str]]:
    """Return the text chunks of `model` under "steered", after those of its base under "base" if `compare`.

    Each model is loaded when its iterator starts, so that consuming them in order holds one at a time.
    """
    if base is not None and not compare:
        raise InputError(f"base={base} is used by compare=True only. Add that, or leave it out.")
    source = resolve_model_source(model, source_options)
    require_onnx_for_precision(runtime_options.precision, [source.directory])
    streams = {}
    if compare:
        base_source = _find_comparison_base(source, base)
        streams["base"] = _stream_base(base_source, source, conversation, decoding, runtime_options)
    return streams | {"steered": _stream_model(source, conversation, decoding, runtime_options)}


def _find_comparison_base(source: ModelSource, base: str | Path | None) -> ModelSource:
    if not (Record.exists(source.directory) and (source.download_weights().directory / PLAN_FILE).is_file()):
        raise InputError(
            f"compare=True needs a steered model, and {source.name} has no {PLAN_FILE}. "
            "Give the output directory of `bake` or `fold`, or its ONNX export."
        )
    if not (record := Record.load(source.directory)).is_steered:
        raise InputError(f"compare=True needs a steered model, and {source.name} is unsteered. Leave it out.")
    base_source = resolve_model_source(base) if base else find_base_model(record.base)
    require_unbaked(base_source)
    return replace(base_source, adapter=source.adapter, trust_remote_code=source.trust_remote_code)


def _stream_base(
    base: ModelSource,
    steered: ModelSource,
    conversation: Conversation,
    decoding: Decoding,
    options: RuntimeOptions,
) -> Iterator[str]:
    """Run `base` with the processor arguments and the prompt template that `steered` stores."""
    from cast_export.architectures import identify_family
    from cast_export.inference.model import load_model
    from cast_export.onnx.prompt_template import read_prompt_template
    from cast_export.plan import Plan

    family = identify_family(base)
    template = family.prompt_template or read_prompt_template(steered.directory)
    if options.device.endswith("ExecutionProvider"):  # not a torch device
        options = replace(options, device="cpu" if options.device.startswith("CPU") else "auto")
    plan_args = Plan.load(steered.directory / PLAN_FILE).processor_args
    yield from _stream_checkpoint(
        load_model(base, options, replace(family, prompt_template=template), plan_args=plan_args),
        conversation,
        decoding,
    )
    gc.collect()


def _stream_model(
    source: ModelSource, conversation: Conversation, decoding: Decoding, options: RuntimeOptions
) -> Iterator[str]:
    if is_onnx_directory(source.directory):
        from cast_export.onnx.runtime import OnnxModel

        model = OnnxModel(
            source.directory,
            precision=options.precision,
            provider=options.device,
            processor_args=options.processor_args,
            adapter=source.adapter,
        )
        logger.info(f"Running on {model.provider}, at precision={model.precision}.")
        yield from model.stream_chat(conversation, decoding)
    else:
        from cast_export.inference.model import load_model

        yield from _stream_checkpoint(load_model(source, options), conversation, decoding)


def _stream_checkpoint(model: "Model", conversation: Conversation, decoding: Decoding) -> Iterator[str]:
    from cast_export.generation.decoding import detokenize
    from cast_export.inference.generation import stream_tokens

    return detokenize(stream_tokens(model, conversation, decoding), model.prompt_encoder.tokenizer)
