"""The training loss: KL divergence + yes/no error + hallucination + repetition − recall."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import kl_div, logsigmoid

from cast_export.calibration.candidates import CaptionTarget, ReferenceCompletion
from cast_export.calibration.examples import TrainingExample
from cast_export.dialogue import Request
from cast_export.inference.generation import compute_yes_margins
from cast_export.inference.model import Model


@dataclass(frozen=True)
class LossWeights:
    """The weight of each loss term, relative to the KL divergence. docs/method.md gives the formula."""

    answers: float = 6.0
    caution: float = 0.9  # the weight of hallucination
    recall: float = 1.0
    repetition: float = 0.8  # without it, a repetition loop is the cheapest way to avoid hallucination


class Loss:
    """Each term is normalized by its total over `examples`, so `weights` mean the same on any dataset."""

    def __init__(self, model: Model, examples: Sequence[TrainingExample], weights: LossWeights) -> None:
        self._model = model
        captions = [example.caption for example in examples if example.caption]
        image_answers = [example.open_answer for example in examples if example.open_answer and example.image]
        text_answers = [
            example.open_answer for example in examples if example.open_answer and not example.image
        ]

        def normalize_weight(weight: float, total: float) -> float:
            return weight * len(examples) / max(total, 1)

        def count_tokens(references: Sequence[ReferenceCompletion]) -> int:
            return sum(len(reference.tokens) for reference in references)

        def sum_masked_probability(mask_index: int) -> float:
            return sum(
                float(caption.reference.top_k_log_probs[caption.masks[mask_index]].exp().sum())
                for caption in captions
            )

        question_count = sum(len(example.questions) for example in examples)
        self._answer_weight = normalize_weight(weights.answers, question_count)
        self._format_kl_weight = normalize_weight(1, len(captions))
        self._caption_kl_weight = normalize_weight(1, count_tokens([c.reference for c in captions]))
        self._open_answer_kl_weight = normalize_weight(1, count_tokens(image_answers))
        self._text_kl_weight = normalize_weight(1, count_tokens(text_answers))
        mask_weights = (-weights.recall, weights.caution, weights.repetition)  # in `CandidateMasks` order
        self._mask_weights = [
            normalize_weight(weight, sum_masked_probability(mask_index))
            for mask_index, weight in enumerate(mask_weights)
        ]

    def __call__(self, *examples: TrainingExample) -> Tensor:
        """Return the summed loss of `examples` under the active steering hooks, from one forward pass.

        Either all of `examples` have an image, or none has.
        """
        requests, completions = [], []
        for example in examples:
            prompts = [prompt for prompt, _ in example.questions] + [r.prompt for r in example.references]
            requests.append(Request(example.image, tuple(prompts)))
            completions.append([(0,)] * len(example.questions) + [r.tokens for r in example.references])
        log_probs = self._model.compute_batch_logits(requests, completions).log_softmax(-1)
        token_counts = [sum(map(len, token_lists)) for token_lists in completions]
        losses = map(self._compute_loss, examples, log_probs.split(token_counts), strict=True)
        return torch.stack(list(losses)).sum()

    def _compute_loss(self, example: TrainingExample, log_probs: Tensor) -> Tensor:
        """`log_probs`, shape [token_count, vocab_size], covers the questions and then the references."""
        caption, open_answer, questions = example.caption, example.open_answer, example.questions
        answer_log_probs, *reference_log_probs = log_probs.split(
            [len(questions), *(len(reference.tokens) for reference in example.references)]
        )
        is_present = torch.tensor(
            [label for _, label in questions], dtype=torch.bool, device=log_probs.device
        )
        # Only the yes/no margin is trained: a reward for the token itself would shorten every other answer.
        margins = compute_yes_margins(self._model, answer_log_probs)
        correct_log_probs = logsigmoid(torch.where(is_present, margins, -margins))
        # Bounded, unlike -log p: labeled objects that are too small to see would train a bias toward yes.
        loss = self._answer_weight * (2 - 2 * (correct_log_probs / 2).exp()).sum()
        if caption:
            top_k_log_probs = gather_top_k(reference_log_probs[0], caption.reference)
            for weight, mask in zip(self._mask_weights, caption.masks, strict=True):
                loss = loss + weight * top_k_log_probs[mask].exp().sum()
            loss = loss + self._format_kl_weight * compute_format_penalty(top_k_log_probs, caption)
            loss = loss + self._caption_kl_weight * compute_top_k_kl(top_k_log_probs, caption.reference)
        if open_answer:
            kl_divergence = compute_top_k_kl(gather_top_k(reference_log_probs[-1], open_answer), open_answer)
            loss = (
                loss
                + (self._open_answer_kl_weight if example.image else self._text_kl_weight) * kl_divergence
            )
        return loss


def gather_top_k(log_probs: Tensor, reference: ReferenceCompletion) -> Tensor:
    """Return `log_probs` at the reference's top-k tokens, shape [token_count, k].

    Args:
        log_probs: Model log-probabilities, shape [token_count, vocab_size].
        reference: Base-model `top_k_ids`, shape [token_count, k].
    """
    return log_probs.gather(-1, reference.top_k_ids.to(log_probs.device))


def compute_format_penalty(top_k_log_probs: Tensor, caption: CaptionTarget) -> Tensor:
    """Return the generalized KL divergence from the base model over `caption.format_mask`.

    The probabilities need not sum to one: it is zero at the base model's, and positive on either side.

    Args:
        top_k_log_probs: The result of `gather_top_k`, shape [token_count, k].
        caption: Base-model `top_k_log_probs` and the `format_mask`, shape [token_count, k].
    """
    base = caption.reference.top_k_log_probs[caption.format_mask].to(top_k_log_probs.device)
    steered = top_k_log_probs[caption.format_mask]
    return (kl_div(steered, base, reduction="none", log_target=True) - base.exp() + steered.exp()).sum()


def compute_top_k_kl(top_k_log_probs: Tensor, reference: ReferenceCompletion) -> Tensor:
    """Return KL(reference || model), summed over positions. Tokens outside the top k form one tail class.

    Args:
        top_k_log_probs: The result of `gather_top_k`, shape [token_count, k].
        reference: Base-model `top_k_log_probs`, shape [token_count, k].
    """
    base = reference.top_k_log_probs.to(top_k_log_probs.device)
    base_tail, tail = ((1 - log_probs.exp().sum(-1)).clamp(min=1e-6) for log_probs in (base, top_k_log_probs))
    top_k_kl = kl_div(top_k_log_probs, base, reduction="sum", log_target=True)
    return top_k_kl + kl_div(tail.log(), base_tail, reduction="sum")
