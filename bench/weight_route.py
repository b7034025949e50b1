"""Measure the distance of a weight-route checkpoint from constant hooks, on inputs that its gates never saw.

Each figure is KL(hooks || checkpoint) as a percentage of KL(hooks || base model), computed in float32 from
the checkpoint's stored bfloat16 weights.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import cast_export
from bench.measurement import make_temp_directory, print_header, print_row
from cast_export.datasets import read_dataset
from cast_export.dialogue import Decoding, Request
from cast_export.evaluation.runner import generate_cached
from cast_export.inference.generator import TorchGenerator
from cast_export.verification.result import compute_kl_divergence

COCO = Path(__file__).parents[2] / "shared" / "data" / "coco"
QUESTIONS = ("What is happening here?", "Is there a person in the image?", "What stands out most, and why?")
CAPTION_PROMPT = "Describe this image."
TEXT_TOKEN_COUNT = 1500


def measure_dialogues(models, plan, requests, max_new_tokens):
    base, _ = models
    completions = generate_cached(TorchGenerator("Answers", base, plan), requests, Decoding(max_new_tokens))

    def compute_logits(model):
        return torch.cat(
            [
                model.compute_completion_logits(request.image, request.prompts, [row.tokens for row in rows])
                for request, rows in zip(requests, completions, strict=True)
            ]
        )

    return compare_models(models, plan, compute_logits)


def compute_text_logits(token_ids, model):
    """Return the logits at every third position."""
    return model.network.lm_head(model.decoder(input_ids=token_ids).last_hidden_state[0, ::3])


def measure_text(models, plan, path, use_template):
    encoder = models[0].prompt_encoder
    token_ids = encoder.tokenizer.encode(path.read_text(encoding="utf-8"), verbose=False)[:TEXT_TOKEN_COUNT]
    if use_template:
        token_ids = encoder.process_prompt(None, encoder.tokenizer.decode(token_ids))["input_ids"][0].tolist()
    return compare_models(models, plan, partial(compute_text_logits, torch.tensor([token_ids])))


@torch.no_grad()
def compare_models(models, plan, compute_logits):
    base, baked = models
    with cast_export.steer(base, plan):
        hooked = compute_logits(base)
    distance, effect = (compute_kl_divergence(compute_logits(model), hooked) for model in (baked, base))
    return f"{distance / effect:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("plan", help="a plan with gates")
    parser.add_argument("texts", nargs="+", type=Path, help="files of at least 1,500 tokens")
    parser.add_argument(
        "--data", type=Path, default=COCO / "test.jsonl", help="images outside the plan's data"
    )
    parser.add_argument("--chat", action="store_true", help="give each text as a message, in the template")
    options = parser.parse_args()
    plan = cast_export.Plan.load(options.plan)
    images = [sample.image for sample in read_dataset(options.data, COCO / "images", samples=6).samples]
    caption_requests = [Request(image, (CAPTION_PROMPT,)) for image in images]
    with make_temp_directory() as directory:
        baked = cast_export.fold(options.model, plan, directory / "out", route="weight").folder

        def load_models(is_split):
            keywords = {"dtype": "float32", "processor_args": {"do_image_splitting": is_split}}
            return [cast_export.load(source, **keywords) for source in (options.model, baked)]

        split_cell = measure_dialogues(load_models(True), plan, caption_requests[:3], 64)
        models = load_models(False)
        cells = [
            measure_dialogues(models, plan, [Request(image, QUESTIONS) for image in images], 24),
            measure_dialogues(models, plan, caption_requests, 96),
            split_cell,
            *(measure_text(models, plan, path, options.chat) for path in options.texts),
        ]
    print_header("Model", "Questions", "Captions", "Split images", *(path.name for path in options.texts))
    print_row(options.model, *cells)


if __name__ == "__main__":
    main()
