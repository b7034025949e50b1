"""Encode a conversation with the model's chat template and processor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cast_export.dialogue import Conversation, Message
from cast_export.errors import InputError
from cast_export.generation.image_errors import open_images
from cast_export.generation.prompts import PromptEncoder, PromptTemplateEncoding


def encode_conversation(prompt_encoder: PromptEncoder, conversation: Conversation) -> PromptTemplateEncoding:
    """Return the tokens and image arrays of `conversation`. Control tokens in its text remain text."""
    if prompt_encoder.template is not None:
        return _encode_single_turn(prompt_encoder, conversation)
    processor, messages = prompt_encoder.processor, list(conversation.messages)
    if _find_omitted_part(prompt_encoder, messages):  # some templates read lists of parts only
        messages = [message | {"content": _list_parts(message)} for message in messages]
    if omitted := _find_omitted_part(prompt_encoder, messages):
        raise InputError(
            f"The model's chat template omits {omitted}. Move it into a user message, or remove it."
        )
    # The processor would expand or reject a control token, so such a text is replaced after encoding.
    delimiter = prompt_encoder.tokenizer.eos_token or prompt_encoder.tokenizer.pad_token
    placeholders = {
        text: f"{delimiter}text{index}{delimiter}"
        for index, text in enumerate(conversation.texts)
        if prompt_encoder.has_control_token(text)
    }
    with open_images(processor, conversation.images) as images:
        remaining_images = iter(images)
        output = processor.apply_chat_template(
            [_fill_message(message, remaining_images, placeholders) for message in messages],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="np",
        )
    encoding = PromptTemplateEncoding.from_output(output, bool(images))
    tokens = encoding.tokens
    for text, placeholder in placeholders.items():
        tokens = prompt_encoder.replace_placeholder(tokens, placeholder, text)
    return replace(encoding, tokens=tokens)


def _fill_message(message: Message, images: Iterator[Any], placeholders: Mapping[str, str]) -> Message:
    """Return `message` with the next `images` in its image parts, and `placeholders` for their texts."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": placeholders.get(content, content)}
    parts = [
        part | {"image": next(images)}
        if part["type"] == "image"
        else part | {"text": placeholders.get(part["text"], part["text"])}
        for part in content
    ]
    return message | {"content": parts}


def _encode_single_turn(prompt_encoder: PromptEncoder, conversation: Conversation) -> PromptTemplateEncoding:
    if len(conversation.messages) > 1 or len(conversation.images) > 1:
        raise InputError(
            f"The model's prompt template, {prompt_encoder.template!r}, takes one user message with at most "
            "one image. Leave out the system prompt, the history and any further image."
        )
    encoding = prompt_encoder.encode_placeholder(next(iter(conversation.images), None))
    tokens = prompt_encoder.encode_prompt(encoding, "".join(conversation.texts))
    return replace(encoding, tokens=tokens)


def _list_parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _find_omitted_part(prompt_encoder: PromptEncoder, messages: Sequence[Message]) -> str | None:
    """Describe the first text or image without which `messages` render the same, if there is one."""
    rendered = prompt_encoder.render_messages(messages)
    for index, message in enumerate(messages):
        parts = _list_parts(message)
        for part_index, part in enumerate(parts):
            if part.get("text") == "":  # as in a message that only calls a tool
                continue
            # Text is extended rather than removed, because a template may trim it to nothing.
            replacement = [] if part["type"] == "image" else [part | {"text": f"{part['text']}x"}]
            content: Any = [*parts[:part_index], *replacement, *parts[part_index + 1 :]]
            if isinstance(message["content"], str):
                content = content[0]["text"]
            changed = message | {"content": content or [{"type": "text", "text": ""}]}
            if (
                prompt_encoder.render_messages([*messages[:index], changed, *messages[index + 1 :]])
                == rendered
            ):
                return f"the {part['type']} in messages[{index}], whose role is {message['role']}"
    return None
