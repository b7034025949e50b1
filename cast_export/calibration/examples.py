"""Training examples: each image's object questions, and the base model's own completions."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from cast_export.benchmarks.tasks.pope import format_question
from cast_export.calibration.candidates import CandidateClassifier, CaptionTarget, ReferenceCompletion
from cast_export.calibration.options import CaptionOptions
from cast_export.calibration.prompts import (
    OBJECT_PROMPT_TEMPLATES,
    OPEN_QUESTIONS,
    TEXT_QUESTIONS,
)
from cast_export.datasets import Dataset, ObjectQuestion, Sample, Vocabulary, make_object_questions
from cast_export.datasets.questions import NEGATIVE_SAMPLINGS, merge_labeled_samples
from cast_export.dialogue import Decoding, ImageSource, Request
from cast_export.evaluation.runner import generate_cached
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.model import Model
from cast_export.inference.tensor_cache import TensorCache
from cast_export.utils import distributed
from cast_export.utils.progress import track_progress

CANDIDATE_COUNT = 32
MAX_IMAGE_COUNT = 256
MIN_EXAMPLE_COUNT, MAX_EPOCH_COUNT = 240, 2  # a small train set gets a second epoch
CAPTION_DECODING = Decoding(max_new_tokens=384)
OPEN_ANSWER_DECODING = Decoding(max_new_tokens=16)


@dataclass(frozen=True)
class TrainingExample:
    """The prompts for one image, or a text-only prompt, with their loss targets."""

    image: ImageSource | None
    questions: tuple[tuple[str, bool], ...] = ()  # (prompt, is_present) pairs
    caption: CaptionTarget | None = None
    open_answer: ReferenceCompletion | None = None

    @property
    def key(self) -> tuple[object, ...]:
        caption = self.caption and (
            self.caption.reference.tokens,
            [mask.nonzero().tolist() for mask in self.caption.masks],
        )
        return (
            self.image and self.image.key,
            self.questions,
            caption,
            self.open_answer and self.open_answer.tokens,
        )

    @property
    def references(self) -> list[ReferenceCompletion]:
        """The caption and then the open answer, where present."""
        return list(filter(None, (self.caption.reference if self.caption else None, self.open_answer)))

    def split_by_prompt(self) -> list[TrainingExample]:
        """Return one example per prompt. Their losses sum to this example's."""
        parts = [TrainingExample(self.image, (question,)) for question in self.questions]
        parts += [TrainingExample(self.image, caption=self.caption)] if self.caption else []
        return parts + (
            [TrainingExample(self.image, open_answer=self.open_answer)] if self.open_answer else []
        )


def prepare_examples(
    model: Model, dataset: Dataset, seed: int, caption_options: CaptionOptions
) -> list[TrainingExample]:
    """Return the examples of all epochs, in training order. Each epoch samples new questions.

    Args:
        model: The base model, which generates the reference completions.
        dataset: The train set, with object labels.
        seed: Seeds the prompts and the order.
        caption_options: The caption prompts and token limit.
    """
    label_space, rng = dataset.label_space, random.Random(seed)
    all_images = _list_labeled_images(dataset)
    images = sample_training_images(all_images, rng)
    caption_images = images[: count_captions(len(images))]
    queries = caption_options.get_prompts(model.family.caption_query)
    classifier = CandidateClassifier(model, caption_images, label_space)
    caption_references = generate_references(
        model,
        [(image.image, rng.choice(queries)) for image in caption_images],
        caption_options.get_decoding(CAPTION_DECODING),
        "Base captions",
    )
    captions = {
        image.image.key: classifier.classify_candidates(i, caption_references[i])
        for i, image in enumerate(caption_images)
    }
    image_prompts: list[tuple[ImageSource | None, str]] = [
        (image.image, rng.choice(OPEN_QUESTIONS)) for image in images if image.image.key not in captions
    ]
    image_prompts += [(None, question) for question in TEXT_QUESTIONS[: len(images) // 4]]
    answers = list(
        zip(
            image_prompts,
            generate_references(model, image_prompts, OPEN_ANSWER_DECODING, "Base answers"),
            strict=True,
        )
    )
    open_answers = {image.key: reference for (image, _), reference in answers if image}
    text_examples = [
        TrainingExample(None, open_answer=reference) for (image, _), reference in answers if not image
    ]

    examples = []
    for epoch in range(count_epochs(len(images))):
        questions = sample_questions(all_images, seed + epoch, label_space.vocabulary)
        epoch_examples = text_examples + [
            TrainingExample(image.image, questions[key], captions.get(key), open_answers.get(key))
            for image in images
            for key in [image.image.key]
        ]
        examples += rng.sample(epoch_examples, len(epoch_examples))
    return [example for example in examples if example.questions or example.caption or example.open_answer]


def count_captions(image_count: int) -> int:
    """Return how many of `image_count` training images are captioned."""
    return (image_count + 1) // 2


def count_epochs(image_count: int) -> int:
    """Return the number of passes over `image_count` training images."""
    return min(MAX_EPOCH_COUNT, math.ceil(MIN_EXAMPLE_COUNT / image_count))


def select_training_samples(dataset: Dataset, seed: int) -> Dataset:
    """Return the samples of the labeled `dataset` whose images `prepare_examples` uses with `seed`."""
    images = sample_training_images(_list_labeled_images(dataset), random.Random(seed))
    keys = {image.image.key for image in images}
    return replace(dataset, samples=tuple(sample for sample in dataset.samples if sample.image.key in keys))


def _list_labeled_images(dataset: Dataset) -> list[Sample]:
    vocabulary = dataset.label_space.vocabulary
    return [image.canonicalize_labels(vocabulary) for image in merge_labeled_samples(dataset.samples)]


def sample_training_images(images: Sequence[Sample], rng: random.Random) -> list[Sample]:
    """Sample up to `MAX_IMAGE_COUNT` of `images`, weighted by object count. The first ones are captioned.

    A crowded image gives more questions, and caution costs the most recall there.
    """
    ranked = sorted(images, key=lambda image: rng.expovariate(len(image.objects or ()) or 1))
    return ranked[:MAX_IMAGE_COUNT]


def sample_questions(
    images: Sequence[Sample], seed: int, vocabulary: Vocabulary | None = None
) -> dict[str, tuple[tuple[str, bool], ...]]:
    """Return balanced (prompt, is_present) pairs by image key, with varied prompt templates.

    Args:
        images: One labeled sample per image. Most get adversarial negative sampling.
        seed: Seeds the objects and the templates.
        vocabulary: The object names and synonyms.
    """
    questions_by_sampling: dict[str, dict[str, list[ObjectQuestion]]] = {
        sampling: {} for sampling in NEGATIVE_SAMPLINGS
    }
    for sampling, questions_by_image in questions_by_sampling.items():
        for question in make_object_questions(images, sampling, seed, 5, vocabulary=vocabulary):  # type: ignore[arg-type]
            questions_by_image.setdefault(question.image.key, []).append(question)
    rng = random.Random(seed)
    # The first template is the most common in practice, so it has triple weight.
    prompt_templates = OBJECT_PROMPT_TEMPLATES + OBJECT_PROMPT_TEMPLATES[:1] * 2
    sampled_questions = {}
    for image in images:
        (sampling,) = rng.choices(("adversarial", "popular", "random"), (10, 1, 1))
        questions = questions_by_sampling[sampling].get(image.image.key, [])
        sampled_questions[image.image.key] = tuple(
            (format_question(rng.choice(prompt_templates), question.name), question.present)
            for question in questions
        )
    return sampled_questions


def generate_references(
    model: Model, image_prompts: Sequence[tuple[ImageSource | None, str]], decoding: Decoding, label: str
) -> list[ReferenceCompletion]:
    """Return the base model's completion and top-k log-probabilities for each prompt. Results are cached.

    Args:
        model: The base model.
        image_prompts: (image, prompt) pairs. The image is None for a text-only prompt.
        decoding: The decoding options.
        label: The progress bar's label.
    """
    requests = [Request(image, (prompt,)) for image, prompt in image_prompts]
    token_lists = [
        completion.tokens
        for (completion,) in generate_cached(TorchGenerator(label, model), requests, decoding)
    ]
    cache = TensorCache("top-k", model.key, CANDIDATE_COUNT)

    def make_reference(index: int) -> ReferenceCompletion:
        (image, prompt), tokens = image_prompts[index], token_lists[index]
        key = image and image.key, prompt, tokens
        if not (entry := cache.get(key)):
            with torch.no_grad():
                top_k = (
                    model.compute_completion_logits(image, [prompt], [tokens])
                    .log_softmax(-1)
                    .topk(CANDIDATE_COUNT)
                )
            cache.put(key, entry := {"top_k_ids": top_k.indices.cpu(), "top_k_log_probs": top_k.values.cpu()})
        return ReferenceCompletion(prompt, tokens, **entry)

    local_indices = distributed.shard_items(range(len(image_prompts)))
    return distributed.gather_shards(
        [make_reference(index) for index in track_progress(local_indices, f"{label}, scoring")]
    )
