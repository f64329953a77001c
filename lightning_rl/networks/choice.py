"""From `actor_network`, `critic_network` and `net_arch` to a module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.config.imports import component
from lightning_rl.errors import InputError, first_line
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.perceptron import MLP, Bundled, checked_activation, checked_widths
from lightning_rl.validation import completed

NetArch = list[int] | dict[str, list[int]] | None


@dataclass(frozen=True)
class NetworkChoice:
    """What makes an actor's or a critic's network, once its inputs and outputs are known.

    Attributes:
        setting: Its name in messages.
        network: The setting's value. None stands for the perceptron of `net_arch`.
        widths: With `activation` and `weight_init`, the model's own, for a bundled network.
    """

    setting: str
    network: Any
    widths: Sequence[int]
    activation: Any
    weight_init: str

    def make(self, inputs: int, outputs: int, output_gain: float = 1.0) -> nn.Module:
        """A new network from `[batch, inputs]` to `[batch, outputs]`."""
        shared = {"widths": self.widths, "activation": self.activation, "output_gain": output_gain}
        shared["weight_init"] = self.weight_init
        if self.network is None:
            return MLP(inputs, outputs, **shared)
        create, arguments = component(self.setting, self.network, "lightning_rl")
        try:
            inherited = shared if _is_bundled(create) else {}
            network: nn.Module = create(inputs, outputs, **{**inherited, **arguments})
            with torch.no_grad(), evaluating(network):
                output = network(torch.zeros(2, inputs))
        except Exception as error:
            raise InputError(
                f"{self.setting}: {first_line(error).rstrip('.')}. It is built as "
                f"Network({inputs}, {outputs}, **init_args), and called on [batch, {inputs}]."
            ) from error
        if not isinstance(output, Tensor) or output.shape != (2, outputs):
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"{self.setting}: must return [batch, outputs], which for a batch of 2 is "
                f"(2, {outputs}). It returned {got}."
            )
        return network

    def ignores_widths(self) -> bool:
        """Whether `net_arch` has no say in it."""
        if self.network is None:
            return False
        create, arguments = component(self.setting, self.network, "lightning_rl")
        return not _is_bundled(create) or "widths" in arguments

    def known_widths(self) -> list[int]:
        """The hidden widths, as far as they are known before a user's own network is built."""
        if self.network is None:
            return list(self.widths)
        create, arguments = component(self.setting, self.network, "lightning_rl")
        widths = arguments.get("widths", self.widths) if _is_bundled(create) else []
        return checked_widths(f"{self.setting}.init_args.widths", widths)


def checked_network(setting: str, network: Any) -> Any:
    """A network setting whose names have all been imported, so that trust has judged them."""
    if network is not None:
        create, arguments = component(setting, network, "lightning_rl")
        if isinstance(create, type) and issubclass(create, Bundled):
            checked_activation(arguments.get("activation", "ReLU"))
    return network


def checked_net_arch(
    net_arch: Any, keys: tuple[str | None, str]
) -> tuple[list[int] | None, list[int] | None]:
    """The widths that `model.net_arch` gives the actor and the critic, whose `keys` these are.

    An actor without a key is itself the critic.
    """
    names = dict.fromkeys(filter(None, keys), net_arch)
    if isinstance(net_arch, Mapping):
        if keys[0] is None and net_arch.get("pi") is not None:
            raise InputError("model.net_arch.pi: this model has no actor. Give one list, or `qf`.")
        names = completed("model.net_arch", net_arch, dict.fromkeys(("pi", keys[1])))
    actor, critic = (
        None
        if (widths := names[key or keys[1]]) is None
        else checked_widths("model.net_arch", widths)
        for key in keys
    )
    return actor, critic


def _is_bundled(create: Any) -> bool:
    """A user's subclass of one is not, since its constructor is its own."""
    return create in Bundled.__subclasses__()
