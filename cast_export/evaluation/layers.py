"""Find the transformer layers of the vision encoder and the decoder, and record their outputs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from cast_export.architectures import Family
from cast_export.errors import InputError


def find_vision_layers(network: Any, family: Family) -> nn.ModuleList:
    """Return the layers of the vision encoder of `network`, which may be on the meta device."""
    encoder = network.get_encoder(modality="image")  # the network itself, if it has none
    return _find_layers(nn.Module() if encoder is network else encoder, f"{family.name}'s vision encoder")


def find_decoder_layers(network: Any, family: Family) -> nn.ModuleList:
    """Return the layers of the decoder of `network`, including those with linear attention."""
    return _find_layers(network.get_submodule(family.decoder), f"{family.name}'s decoder")


def get_mlp(layer: nn.Module) -> Any:
    """Return the feed-forward module of `layer`, or None."""
    return getattr(layer, "mlp", getattr(layer, "feed_forward", None))


def get_hidden_states(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the hidden states in a module's `output`."""
    return output[0] if isinstance(output, tuple) else output


@contextmanager
def record_outputs(layers: nn.ModuleList, index: Any = ...) -> Iterator[Sequence[Tensor]]:
    """Yield a list to which each call of one of `layers` appends `hidden_states[index]`, on the CPU."""
    outputs: list[Tensor] = []

    def append_output(_layer: nn.Module, _args: Any, output: Any) -> None:
        outputs.append(get_hidden_states(output)[index].to("cpu", copy=True))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(append_output))
        yield outputs


def _find_layers(root: nn.Module, description: str) -> nn.ModuleList:
    stacks = [
        module
        for module in root.modules()
        if isinstance(module, nn.ModuleList) and module and None not in map(get_mlp, module)
    ]
    if len(stacks) != 1:
        raise InputError(
            f"compare=vti needs one stack of layers with an MLP each, and {description} has {len(stacks)}. "
            "Omit it. compare=vti:0,STRENGTH needs only the decoder's."
        )
    return stacks[0]
