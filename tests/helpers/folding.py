"""Fold a random plan into a checkpoint, and compare the result with hooks."""

import json

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.native import open_native_source
from cast_export.folding import select_route, write_checkpoint
from cast_export.hooks import steer
from cast_export.options import SourceOptions
from tests.helpers.tiny_models import add_random_gates, make_random_plan

TOLERANCE = 1e-4


def fold_random_plan(base, out, plan=None, route=None, **source_options):
    source = resolve_model_source(base, SourceOptions(**source_options))
    family = identify_family(source)
    plan = plan or make_random_plan(family)
    if route == "weight" and plan.gates is None:
        plan = add_random_gates(plan)
    fold_route = select_route(family, route, has_gates=plan.gates is not None)
    out.mkdir()
    with open_native_source(source) as native:
        return family, plan, write_checkpoint(native, fold_route, plan, out)


def load_with_transformers(directory, dtype=torch.float32, **options):
    model, report = AutoModelForImageTextToText.from_pretrained(
        directory, dtype=dtype, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def make_noise_image(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (50, 70, 3), dtype=np.uint8))


def make_messages(question):
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]


def make_padded_batch(directory, family, **options):
    processor = AutoProcessor.from_pretrained(directory, **options)
    texts = [
        family.prompt_template.format(prompt=question)
        if family.prompt_template
        else processor.apply_chat_template(make_messages(question), add_generation_prompt=True)
        for question in ("Is there a cat?", "Please describe this image in detail.")
    ]
    images = [[make_noise_image(0)], [make_noise_image(1)]]
    return processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")


def decode_logits(model, inputs):
    """Of the prompt's last token, and of three cached steps."""
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


def measure_hook_distances(base, baked, plan, logits_of, **options):
    """The largest logit difference of the baked model, and of the unsteered one."""
    model = load_with_transformers(base, **options)
    unsteered = logits_of(model)
    marker = json.loads((baked / "config.json").read_text())["cast_export"]
    with steer(model, plan, gated=marker["route"] == "weight"):
        hooked = logits_of(model)
    return [
        float((other - hooked).abs().max())
        for other in (logits_of(load_with_transformers(baked, **options)), unsteered)
    ]


def assert_equals_hooks(base, baked, family, plan, **options):
    inputs = make_padded_batch(baked, family, **options)
    error, effect = measure_hook_distances(
        base, baked, plan, lambda model: decode_logits(model, inputs), **options
    )
    assert error < TOLERANCE < effect / 100


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
