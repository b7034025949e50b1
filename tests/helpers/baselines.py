"""Teacher-force a decoder factory, and build the same inputs for stock transformers."""

import torch

from cast_export.inference.features import move_to_device

STEP_TOKENS = (40, 71, 99)


@torch.no_grad()
def collect_decoder_logits(model, requests, decoder_factory, kept_rows):
    """Return the logits before and after each of `STEP_TOKENS`, shape [len(kept_rows), 4, vocab_size].

    The other rows are removed after the first step.
    """
    decoder = decoder_factory(model, requests, list(model.encode_requests(requests)))
    logits = [decoder.logits[kept_rows]]
    decoder.decode_step(torch.full((len(decoder.logits),), STEP_TOKENS[0]))
    logits.append(decoder.logits[kept_rows])
    decoder.filter_rows(torch.tensor(kept_rows))
    for token in STEP_TOKENS[1:]:
        decoder.decode_step(torch.full((len(kept_rows),), token))
        logits.append(decoder.logits)
    return torch.stack(logits, dim=1)


def make_reference_inputs(model, image, prompt, tokens=()):
    """Return the processor's output for `image` and `prompt`, followed by `tokens`."""
    inputs = move_to_device(
        model.prompt_encoder.process_prompt(image and image.open(), prompt), model.network
    )
    suffixes = {"input_ids": list(tokens), "attention_mask": [1] * len(tokens)}
    is_paligemma = model.family.model_type == "paligemma"
    if is_paligemma:
        inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        suffixes[name] = [int(is_paligemma)] * len(tokens)
    for name, suffix in suffixes.items():
        inputs[name] = torch.cat([inputs[name], torch.tensor([suffix], dtype=torch.long)], dim=1)
    return inputs
