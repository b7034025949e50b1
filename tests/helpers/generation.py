"""Reference results from stock transformers, one prompt at a time."""

import torch
from transformers import AutoModelForImageTextToText

from cast_export.inference.features import move_to_device

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS = ("Is there a dog?", "Describe the picture, and all that is in it, at some length.", "Is it red?")


def generate_with_transformers(model, image, prompt, max_new_tokens):
    """Return the greedy tokens of stock `generate`, and their logits, shape [token_count, vocab_size]."""
    inputs = move_to_device(
        model.prompt_encoder.process_prompt(image and image.open(), prompt), model.network
    )
    if model.family.model_type == "paligemma":  # its processor, which marks the prefix, requires an image
        inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
    output = model.network.generate(
        **inputs,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(output.logits)


def compute_reference_activations(model, image, prompt):
    """Return the head output, image-only output and image attention fraction, from full attention matrices.

    The outputs have shape [layer_count, head_count, head_dim], and the fraction [layer_count, head_count].
    """
    network = AutoModelForImageTextToText.from_pretrained(model.source.directory, attn_implementation="eager")
    family, weights, values = model.family, [], []
    for path in family.projections:
        attention = network.get_submodule(path.rpartition(".")[0])
        attention.register_forward_hook(lambda _module, _input, output: weights.append(output[1][0, :, -1]))
        attention.v_proj.register_forward_hook(lambda _module, _input, output: values.append(output[0]))
    inputs = move_to_device(model.prompt_encoder.process_prompt(image.open(), prompt), network)
    with torch.no_grad():
        network(**inputs)
    weights = torch.stack(weights)
    values = torch.stack(values).unflatten(-1, (-1, family.head_dim))
    values = values.repeat_interleave(family.head_count // values.shape[2], dim=2)
    image_weights = weights * (inputs["input_ids"][0] == network.config.image_token_id)
    image_fraction = image_weights.sum(-1)
    image_only_output = torch.einsum(
        "lht,lthd->lhd", (image_weights / image_fraction[..., None]).nan_to_num(0), values
    )
    return torch.einsum("lht,lthd->lhd", weights, values), image_only_output, image_fraction
