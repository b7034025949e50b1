"""Identify a model's family, and locate its attention heads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cast_export.architectures import internvl2
from cast_export.architectures.adapter import Adapter, select_adapter
from cast_export.architectures.config import Config, read_config
from cast_export.architectures.source import ModelSource
from cast_export.errors import InputError

if TYPE_CHECKING:
    from cast_export.architectures.layout import DecoderLayout

type Rebuild = Callable[[Config], tuple[Config, DecoderLayout]]
"""Applies changes to the decoder's config, and returns the new config.json with the layout that it builds."""


@dataclass(frozen=True)
class Family:
    """A model's adapter and decoder layout. It says nothing about how a plan is folded."""

    model_type: str
    name: str
    decoder: str  # module path of the text decoder
    projections: tuple[str, ...]  # module paths; a plan's layers are these, in this order
    head_count: int
    head_dim: int
    shares_prefix: bool
    prompt_template: str | None
    caption_query: str
    loadable: bool  # False: a plan can be folded in, but transformers cannot run the model
    adapter: Adapter = field(repr=False)
    layout: DecoderLayout = field(repr=False, compare=False)
    rebuild: Rebuild | None = field(repr=False, compare=False)  # None for a loaded model

    def require_loadable(self) -> None:
        if not self.loadable:
            raise InputError(
                f"transformers cannot run {self.name}, so it cannot be calibrated, evaluated or verified. "
                "`fold` still takes a plan for it."
            )


def identify_family(source: ModelSource) -> Family:
    """Return the family of `source` from its config alone. Its layout is built on the meta device."""
    config = read_config(source)
    if config["model_type"] == internvl2.ORIGINAL_INTERNVL:
        config = internvl2.convert_config(source, config)
    adapter = select_adapter(config["model_type"], source.adapter)
    # This imports transformers, so the checks above come first.
    from cast_export.architectures.inspection import inspect_architecture

    return _create_family(adapter, *inspect_architecture(source, config, adapter))


def detect_family(network: Any) -> Family:
    """Return the family of `network`, a loaded transformers model."""
    from cast_export.architectures.layout import find_decoder_layout

    adapter = select_adapter(network.config.model_type)
    return _create_family(adapter, find_decoder_layout(network, adapter), None)


def _create_family(adapter: Adapter, layout: DecoderLayout, rebuild: Rebuild | None) -> Family:
    return Family(
        model_type=adapter.model_type,
        name=adapter.name,
        decoder=layout.decoder,
        projections=layout.projections,
        head_count=layout.head_count,
        head_dim=layout.head_dim,
        shares_prefix=adapter.shares_prefix,
        prompt_template=adapter.prompt_template,
        caption_query=adapter.caption_query,
        loadable=hasattr(layout.model, "generate"),
        adapter=adapter,
        layout=layout,
        rebuild=rebuild,
    )
