"""The baselines: stock transformers, one prompt at a time, as in research code."""

import numpy as np
import torch
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC


def encode_inputs(model, image, prompt):
    content = [{"type": "image", "image": image.open()}, {"type": "text", "text": prompt}]
    return model.processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.network.device, model.network.dtype)


@torch.no_grad()
def record_head_outputs(model, image, prompt):
    """Return the last token's `o_proj` inputs, shape [layer_count, head_count * head_dim].

    The image-only output is skipped, because it would require eager attention.
    """
    outputs = []
    hooks = [
        projection.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0][0, -1].float().cpu()))
        for projection in model.projections
    ]
    model.network(**encode_inputs(model, image, prompt), logits_to_keep=1, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs)


def fit_probes(features):
    """Return each head's cross-validated accuracy, computed serially.

    Args:
        features: Shape [layer_count, head_count, sample_count, 2, head_dim].
    """
    sample_count = features.shape[2]
    labels, groups = np.tile([0, 1], sample_count), np.repeat(np.arange(sample_count), 2)
    probe = make_pipeline(StandardScaler(), LinearSVC(dual=False, tol=1e-3))
    return [
        cross_val_score(
            probe, head.reshape(2 * sample_count, -1), labels, groups=groups, cv=GroupKFold(3)
        ).mean()
        for layer in features
        for head in layer
    ]


def generate_text(model, image, prompt, max_new_tokens):
    inputs = encode_inputs(model, image, prompt)
    output = model.network.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return model.processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
