"""One gradient step: gradients, their mean over ranks, clipping, and the optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.optim import Optimizer

from lightning_rl.optim.optimizer_rules import GroupRule, LossScale, make_rules


class GradientStep:
    """Steps one optimizer, eagerly through Lightning or as part of a compiled graph.

    Args:
        optimizer: The stock optimizer, which owns the state on both paths.
        max_norm: Bounds the norm of all its gradients together.
        max_value: Bounds each element.
        ranks: How many processes share the step.
        backward: Lightning's `manual_backward`.
        step: The `step` of Lightning's wrapper, which applies the precision plugin.
        scaler: That of 16-bit training, which owns the loss's scale on both paths.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_norm: float | None,
        max_value: float | None,
        ranks: int,
        backward: Callable[..., None],
        step: Callable[[], object],
        scaler: Any,
    ) -> None:
        self.optimizer = optimizer
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.max_norm, self.max_value, self.ranks = max_norm, max_value, ranks
        self.backward, self.step, self.scaler = backward, step, scaler
        self.rules: list[GroupRule] = []
        self.state: list[Tensor] = []
        self._scale: LossScale | None = None

    def prepare_to_compile(self) -> None:
        """Bind `state`, the tensors of the optimizer and the scaler, once they are restored."""
        self.rules = make_rules(self.optimizer)
        self._moments = [
            one[key] for rule in self.rules for one in rule.states for key in sorted(one)
        ]
        self.state = list(self._moments)
        if self.scaler is not None:
            self._scale = LossScale(self.scaler, self.parameters[0].device)
            self.state += [self._scale.factor, self._scale.good_steps]

    def __call__(self, loss: Tensor) -> Tensor:
        """Descend `loss`, and return the gradient's norm before clipping."""
        if torch.compiler.is_compiling():
            return self._compiled(loss)
        trained = [p for p in self.parameters if p.requires_grad]
        for parameter in self.parameters:
            parameter.grad = None
        self.backward(loss, inputs=trained)
        found = tuple(torch.zeros_like(p) if p.grad is None else p.grad for p in trained)
        scale = self.scaler.get_scale() if self.scaler else 1.0
        gradients, norm = self._clipped(self.averaged(found), scale)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient
        self.step()
        return norm

    def _compiled(self, loss: Tensor) -> Tensor:
        scale = self._scale
        loss = loss if scale is None else loss * scale.factor
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        with torch.no_grad():
            if scale is None:
                return self._apply(found)
            changed = [*self.parameters, *self._moments]
            before = [x.clone() for x in changed]
            norm = self._apply([gradient / scale.factor for gradient in found])
            for x, old in zip(changed, before, strict=True):  # a step that overflowed is undone
                x.copy_(torch.where(norm.isfinite(), x, old))
            scale.update(norm.isfinite())
        return norm

    def _apply(self, found: Sequence[Tensor]) -> Tensor:
        gradients, norm = self._clipped(self.averaged(found), 1.0)
        start = 0
        for rule in self.rules:
            rule.apply(gradients[start : start + len(rule.parameters)])
            start += len(rule.parameters)
        return norm

    def averaged(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The mean of each tensor over the ranks."""
        if self.ranks == 1:
            return gradients
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        if torch.compiler.is_compiling():
            everyone: Any = torch.distributed.group.WORLD
            flat = collectives.all_reduce(flat, "sum", everyone)
        else:
            torch.distributed.all_reduce(flat)
        parts = (flat / self.ranks).split([gradient.numel() for gradient in gradients])
        return [part.view(g.shape) for part, g in zip(parts, gradients, strict=True)]

    def _clipped(
        self, gradients: Sequence[Tensor], scale: float
    ) -> tuple[Sequence[Tensor], Tensor]:
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        norm = torch.linalg.vector_norm(norms) / scale
        if self.max_norm is not None:
            factor = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
            gradients = [gradient * factor for gradient in gradients]
        if self.max_value is not None:
            bound = self.max_value * scale
            # An overflow must stay visible, so that the loss scaler skips the step.
            gradients = [torch.where(g.isinf(), g, g.clamp(-bound, bound)) for g in gradients]
        return gradients, norm
