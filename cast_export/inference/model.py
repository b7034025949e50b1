"""A loaded model, and the forward pass shared by activation recording, training and generation."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cast_export.architectures import Family, identify_family
from cast_export.architectures.source import ModelSource
from cast_export.architectures.transformers_compat import swap_attention_implementation
from cast_export.checkpoints.fingerprint import fingerprint_network
from cast_export.checkpoints.native import open_native_source, require_weights
from cast_export.dialogue import Conversation, ImageSource, Request
from cast_export.errors import InputError
from cast_export.generation.chat import encode_conversation
from cast_export.generation.processor_args import require_effective_args
from cast_export.generation.processors import load_processor
from cast_export.generation.prompts import PromptEncoder, Tokens
from cast_export.generation.settings import read_generation_settings
from cast_export.inference import tensor_cache
from cast_export.inference.attention import IMPLEMENTATION, AttentionCall, ForwardContext
from cast_export.inference.features import EncodedImageFeatures, ImageEncoder, move_to_device
from cast_export.inference.loading import choose_device, choose_dtype, load_network, read_stored_dtype
from cast_export.inference.packing import EncodedRequest, PackedBatch, append_completion, pack_requests
from cast_export.options import RuntimeOptions
from cast_export.utils.cache import compute_digest, compute_file_digest

_SPLITTING_SETTING = "do_image_splitting"


class Model:
    """A loaded model. `network` and `processor` are the transformers objects."""

    def __init__(
        self,
        source: ModelSource,
        family: Family,
        network: Any,
        processor: Any,
        processor_args: Mapping[str, Any],
    ) -> None:
        self.source, self.family, self.network, self.processor = source, family, network, processor
        self.processor_args = dict(processor_args)
        self.decoder: Any = network.get_submodule(family.decoder)
        self.projections: list[nn.Module] = [network.get_submodule(path) for path in family.projections]
        self.prompt_encoder = PromptEncoder(processor, family.prompt_template)
        self.generation_settings = read_generation_settings(source.directory, self.prompt_encoder)
        self._image_encoder: tuple[object, ImageEncoder] | None = None
        remote_code = sorted(source.directory.glob("*.py")) if source.trust_remote_code else []
        self._code_digests = [compute_file_digest(path) for path in remote_code]
        # Read at once, because the directory of a converted source is temporary.
        self._default_image_processor = processor.image_processor
        if processor_args:
            self._default_image_processor = type(processor.image_processor).from_pretrained(source.directory)

    def with_default_image_settings(self) -> Model | None:
        """Return a view of this model without `processor_args`, or None if they change no image setting."""
        if self._default_image_processor.to_dict() == self.processor.image_processor.to_dict():
            return None
        return self._with_image_processor(self._default_image_processor)

    def without_default_splitting(self) -> Model:
        """Return a view that encodes whole images. `do_image_splitting` in `processor_args` still applies."""
        image_processor = copy.copy(self.processor.image_processor)
        if _SPLITTING_SETTING in self.processor_args or not getattr(
            image_processor, _SPLITTING_SETTING, False
        ):
            return self
        setattr(image_processor, _SPLITTING_SETTING, False)
        return self._with_image_processor(image_processor)

    def _with_image_processor(self, image_processor: Any) -> Model:
        model = copy.copy(self)
        model.processor, model._image_encoder = copy.copy(self.processor), None
        model.processor.image_processor = image_processor
        model.prompt_encoder = PromptEncoder(model.processor, self.family.prompt_template)
        return model

    @property
    def image_encoder(self) -> ImageEncoder:
        """The image encoder. It is rebuilt, with a new cache key, if the weights or the vocabulary change."""
        state = fingerprint_network(self.network), len(self.prompt_encoder.tokenizer)
        if self._image_encoder is None or self._image_encoder[0] != state:
            weights_digest = self._hash_weights(in_decoder=False)
            self._image_encoder = (
                state,
                ImageEncoder(self.network, self.decoder, self.prompt_encoder, weights_digest),
            )
        return self._image_encoder[1]

    def _hash_weights(self, *, in_decoder: bool) -> str:
        tensor_digests = fingerprint_network(self.network).hash_tensors("raw")
        prefix = f"{self.family.decoder}."
        selected = [entry for entry in tensor_digests if entry[0].startswith(prefix) == in_decoder]
        return compute_digest([selected, self._code_digests])

    @property
    def key(self) -> str:
        """A digest of everything in the model that affects an output."""
        config_fields = {
            name: value for name, value in self.decoder.config.to_dict().items() if name != "_name_or_path"
        }
        decoder_digest = self._hash_weights(in_decoder=True)
        return compute_digest(
            [self.image_encoder.key, decoder_digest, config_fields, self.family.prompt_template]
        )

    def encode_requests(self, requests: Sequence[Request]) -> Iterator[EncodedRequest]:
        """Yield the image features and prompt tokens of each of `requests`."""
        images = self.image_encoder.encode_images([request.image for request in requests])
        for image, request in zip(images, requests, strict=True):
            yield EncodedRequest(image, [self.encode_prompt(image, prompt) for prompt in request.prompts])

    def encode_conversation(self, conversation: Conversation) -> EncodedRequest:
        """Return the features of all images in `conversation`, and its tokens as one sequence."""
        encoding = encode_conversation(self.prompt_encoder, conversation)
        self._require_context_length(encoding.tokens, "".join(conversation.texts[-1:]))
        features = self.image_encoder.compute_features(encoding, conversation.images)
        return EncodedRequest(features, [self._append_completion(features.template_encoding.tokens, ())])

    def encode_prompt(
        self, image: EncodedImageFeatures, prompt: str, completion: Sequence[int] = ()
    ) -> Tokens:
        """Return the tokens of `prompt` with `image`, followed by `completion` for teacher forcing."""
        tokens = self.prompt_encoder.encode_prompt(image.template_encoding, prompt)
        self._require_context_length(tokens, prompt)
        return self._append_completion(tokens, completion)

    def _require_context_length(self, tokens: Tokens, prompt: str) -> None:
        max_token_count = getattr(self.decoder.config, "max_position_embeddings", None)
        if max_token_count and len(tokens["input_ids"]) > max_token_count:
            raise InputError(
                f"The prompt {prompt[:60]!r} takes {len(tokens['input_ids'])} tokens with its image, and the "
                f"model's limit is {max_token_count}. Shorten it, or lower the resolution with "
                "processor_args=OPTIONS."
            )

    def _append_completion(self, tokens: Tokens, completion: Sequence[int]) -> Tokens:
        extended = append_completion(tokens, completion)
        if getattr(self.decoder.config, "use_bidirectional_attention", False) is True:
            # PaliGemma attends bidirectionally in the prompt (type 0), and causally in the completion.
            is_completion = np.arange(len(extended["input_ids"])) >= len(tokens["input_ids"])
            extended["token_type_ids"] = is_completion.astype(np.int64)
        return extended

    def pack_requests(self, requests: Sequence[EncodedRequest], *, share: bool = True) -> PackedBatch:
        """Pack `requests` into a batch. `share` enables prefix sharing, if the family supports it."""
        image_token_id = self.network.config.image_token_id
        return pack_requests(
            requests, self.prompt_encoder, image_token_id, share=share and self.family.shares_prefix
        )

    def compute_logits(
        self,
        packed: PackedBatch,
        indices: tuple[Tensor, Tensor],
        *,
        cache: Any = None,
        attention_callback: Callable[[AttentionCall], None] | None = None,
    ) -> Tensor:
        """Run `packed`, and return float32 logits at `indices` only, shape [index_count, vocab_size].

        Args:
            packed: The batch.
            indices: Row and column indices into the batch, each of shape [index_count].
            cache: A transformers KV cache to fill.
            attention_callback: Called with each layer's attention inputs.
        """

        def insert_images(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if packed.features is not None:
                embeddings = kwargs["inputs_embeds"]
                is_image, features = packed.is_image.to(embeddings.device), packed.features.to(embeddings)
                kwargs["inputs_embeds"] = embeddings.index_put((is_image,), features[0])
                if len(features) > 1:
                    kwargs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(features[1:])}
            return args, kwargs

        def select_hidden_states(_decoder: nn.Module, _args: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[indices][None]

        with (
            self.decoder.register_forward_pre_hook(insert_images, with_kwargs=True),
            self.decoder.register_forward_hook(select_hidden_states),
        ):
            return self.forward(
                move_to_device(packed.inputs, self.network), cache, ForwardContext(packed, attention_callback)
            )[0].float()

    def compute_completion_logits(
        self, image_source: ImageSource | None, prompts: Sequence[str], completions: Sequence[Sequence[int]]
    ) -> Tensor:
        """Return the teacher-forced logits that predict each token of `completions`.

        Args:
            image_source: The image of all prompts, or None.
            prompts: One prompt per completion.
            completions: Token ids.

        Returns:
            The completions' logits concatenated, shape [total_token_count, vocab_size].
        """
        return self.compute_batch_logits([Request(image_source, tuple(prompts))], [completions])

    def compute_batch_logits(
        self, requests: Sequence[Request], completions: Sequence[Sequence[Sequence[int]]]
    ) -> Tensor:
        """Return `compute_completion_logits` of each request concatenated, from one forward pass.

        Args:
            requests: Either all have an image, or none has.
            completions: Token ids, by request and then by prompt.
        """
        images = self.image_encoder.encode_images([request.image for request in requests])
        encoded_requests = []
        for image, request, token_lists in zip(images, requests, completions, strict=True):
            pairs = zip(request.prompts, token_lists, strict=True)
            sequences = [self.encode_prompt(image, prompt, tokens[:-1]) for prompt, tokens in pairs]
            encoded_requests.append(EncodedRequest(image, sequences))
        packed = self.pack_requests(encoded_requests)
        token_counts = [len(tokens) for token_lists in completions for tokens in token_lists]
        return self.compute_logits(packed, packed.get_last_indices(token_counts))

    def forward(self, inputs: dict[str, Tensor], cache: Any, context: ForwardContext) -> Tensor:
        """Call the network with the packed attention implementation, and return its logits.

        Args:
            inputs: `input_ids`, shape [row_count, token_count], and the network's other keyword arguments.
            cache: A transformers KV cache, or None.
            context: Passed to every attention layer.
        """

        def inject_context(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"cast_context": context}

        with (
            self._use_packed_attention(),
            self.decoder.register_forward_pre_hook(inject_context, with_kwargs=True),
        ):
            return self.network(**inputs, cache=cache, use_cache=cache is not None).logits

    @contextmanager
    def _use_packed_attention(self) -> Iterator[None]:
        """Switch attention within the block only, so that users who call `network` get stock behavior."""
        config = self.decoder.config
        original = swap_attention_implementation(config, IMPLEMENTATION)
        try:
            yield
        finally:
            swap_attention_implementation(config, original)

    @contextmanager
    def enable_gradients(self, use_checkpointing: bool) -> Iterator[None]:
        """Allow backward passes. With `use_checkpointing`, layer activations are recomputed, not stored."""
        layers = [
            module for module in self.decoder.modules() if hasattr(type(module), "gradient_checkpointing")
        ]
        if use_checkpointing:
            self.decoder.activation_checkpointing_enable()
            for layer in layers:
                layer.training = True  # not `train()`, which would enable dropout
        try:
            with self._use_packed_attention(), torch.enable_grad():
                yield
        finally:
            if use_checkpointing:
                self.decoder.activation_checkpointing_disable()
                self.decoder.eval()


def load_model(
    source: ModelSource,
    options: RuntimeOptions,
    family: Family | None = None,
    *,
    plan_args: Mapping[str, Any] | None = None,
) -> Model:
    """Load `source` with stock transformers.

    Args:
        source: The checkpoint.
        options: The device, the dtype and the processor arguments, each of which must have an effect.
        family: The model's family, which saves identifying it again.
        plan_args: Processor arguments stored in a plan. Those of `options` override them.
    """
    processor_args = {**(plan_args or {}), **options.processor_args}
    family = family or identify_family(source)
    family.require_loadable()
    device = choose_device(options.device)
    with open_native_source(source) as native:
        require_weights(native)
        processor = load_processor(native, processor_args)
        require_effective_args(processor, options.processor_args)
        network = load_network(native, device, choose_dtype(options.dtype, device, read_stored_dtype(native)))
        tensor_cache.evict_entries()
        return Model(native, family, network, processor, processor_args)
