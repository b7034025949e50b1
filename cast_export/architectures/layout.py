"""Find the text decoder and its attention output projections in a transformers model."""

import copy
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn

from cast_export.architectures.adapter import Adapter
from cast_export.errors import InputError

_PROJECTION = (
    r"((self_attn|self_attention|attention|attn)\.(o_proj(\.linear)?|out_proj|dense|c_proj|wo|output\.dense)"
    r"|self_attention\.attention\.output|layer\.0\.SelfAttention\.o|mixer\.o_proj)"
)
_NOT_TEXT = re.compile(r"vision|visual|image|perceiver|audio")


@dataclass(frozen=True)
class DecoderLayout:
    model: Any  # the whole model, usually on the meta device
    decoder: str  # module path
    projections: tuple[str, ...]  # module paths of the attention output projections
    config: Any  # the decoder's
    head_count: int
    head_dim: int

    @property
    def attentions(self) -> list[str]:
        return [projection.rpartition(".")[0] for projection in self.projections]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()}

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def key_value_head_count(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.head_count

    @property
    def has_output_bias(self) -> bool:
        return all(self.model.get_submodule(name).bias is not None for name in self.projections)


def build_meta_model(config: Any, trust_remote_code: bool = False) -> Any:
    """Return the model of the transformers config `config` on the meta device."""
    auto_class = transformers.AutoModelForImageTextToText
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class_names = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
        auto_class = getattr(transformers, max(auto_class_names, key=len, default=auto_class.__name__))
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def build_attention_skeleton(config: dict[str, Any], adapter: Adapter) -> Any:
    """Return only the attention layers of a model without a transformers class, at `adapter`'s paths."""
    model: Any = nn.Module()
    model.config = SimpleNamespace(**config)
    width = config["hidden_size"]
    for layer in range(config["num_hidden_layers"]):
        *path, output = str(adapter.projection).format(layer=layer).split(".")
        attention = model
        for part in path:
            if not hasattr(attention, part):
                attention.add_module(part, nn.Module())
            attention = getattr(attention, part)
        attention.add_module(output, nn.Linear(width, width, bias=False, device="meta"))
        attention.add_module(adapter.fused_qkv, nn.Linear(width, 3 * width, device="meta"))
    return model


def find_decoder_layout(model: Any, adapter: Adapter) -> DecoderLayout:
    """Locate the attention output projections of `model`, at `adapter`'s paths or else by their names."""
    modules = dict(model.named_modules())
    decoder_module = modules.get(adapter.decoder) if adapter.decoder else _find_decoder(model)
    decoder = next((name for name, module in modules.items() if module is decoder_module), None)
    config = getattr(decoder_module, "config", model.config)
    projections = () if decoder is None else _find_projections(modules, decoder, config, adapter)
    if decoder is None or not projections:
        raise InputError(
            f"Cannot find the decoder's attention output projections in {adapter.name}. "
            "Name its `decoder` and `projection` in an adapter, and pass that as adapter=FILE."
        )
    width, *other_widths = {modules[name].in_features for name in projections}
    if other_widths:
        raise InputError(
            f"{adapter.name} cannot be steered: its attention layers differ in width, "
            "and a plan has one head size. Choose another model."
        )
    head_count = getattr(config, "decoder_attention_heads", None) or getattr(
        config, "num_attention_heads", None
    )
    if not head_count or width % head_count:
        raise InputError(f"{adapter.name}'s config does not say how many heads it has. Choose another model.")
    return DecoderLayout(model, decoder, projections, config, head_count, width // head_count)


def _find_decoder(model: Any) -> Any:
    """The model names its own decoder: a search by pattern could match the vision tower."""
    while hasattr(model, "get_decoder") and (inner := model.get_decoder()) is not model:
        if not isinstance(inner, transformers.PreTrainedModel) and not hasattr(inner, "config"):
            break
        model = inner
    return model


def _find_projections(
    modules: dict[str, Any], decoder: str, config: Any, adapter: Adapter
) -> tuple[str, ...]:
    pattern = rf"{re.escape(decoder)}[\w.]+?\.(\d+)\.{_PROJECTION}"
    if adapter.projection:
        pattern = re.escape(adapter.projection).replace(r"\{layer\}", r"(\d+)")
    layer_types = dict(enumerate(getattr(config, "layer_types", None) or ()))
    return tuple(
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear)
        and (match := re.fullmatch(pattern, name))
        and not _NOT_TEXT.search(name.removeprefix(decoder))
        and layer_types.get(int(match[1])) != "linear_attention"
    )
