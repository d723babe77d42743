"""Dimension-reduced training (Li et al., arXiv 2103.11154): BFGS in the span of earlier weights."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sooner import settings
from sooner.distributed.buckets import pieces_of
from sooner.errors import ConfigError, ConfigTypeError, real_number, whole_number
from sooner.functional.subspace import bfgs_inverse
from sooner.methods.mindspore.dim_reduce.basis import find_basis
from sooner.methods.mindspore.dim_reduce.closure import Closure
from sooner.runtime.events import Update
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Count,
    NotNegative,
    Share,
)

_SAMPLED_COLUMNS = 64


def _share(name: str, value: float) -> float:
    if real_number(name, value, zero_allowed=True) > 1:
        raise ConfigError(f"{name} must be at most 1, got {value!r}.")
    return float(value)


def _path(name: str, value: settings.Path | None) -> Path | None:
    if not isinstance(value, str | os.PathLike | None):
        raise ConfigTypeError(f"{name} must be a path, got {value!r:.80}.")
    return None if value is None else Path(value).expanduser()


class DimReduce(Method):
    """Replaces the optimizer with a quasi-Newton step in `n_components` dimensions.

    What the gradient has outside them is followed with momentum `gamma` at the rate `alpha`. The
    line search tries the steps 1 and `rho`, and wants the share `sigma` of the predicted gain.
    """

    name = "dim_reduce"
    stage = Stage.UPDATE
    has_switch = True
    fails_when_sharded = "each worker must hold all weights. Use DistributedDataParallel"

    def __init__(
        self,
        rho: Share = 0.55,
        gamma: Share = 0.9,
        alpha: NotNegative = 0.001,
        sigma: Share = 0.4,
        n_components: Count = 32,
        pca_mat_path: settings.Path | None = None,
        weight_load_dir: settings.Path | None = None,
        timeout: Count = 1800,
    ) -> None:
        self.rho, self.gamma, self.sigma = (
            _share("rho", rho),
            _share("gamma", gamma),
            _share("sigma", sigma),
        )
        self.alpha = real_number("alpha", alpha, zero_allowed=True)
        self.n_components = whole_number("n_components", n_components, minimum=1)
        self._path, self._folder = (
            _path("pca_mat_path", pca_mat_path),
            _path("weight_load_dir", weight_load_dir),
        )
        self._timeout = real_number("timeout", timeout)

    def set_up(self) -> None:
        trained = self.context.trained_parameters()
        self._weights: list[Tensor] = list(trained)
        if not trained or any(not p.is_floating_point() for p in trained):
            raise ConfigError(
                "dim_reduce needs real-valued weights to train. Skip it for this model."
            )
        shapes = {name: tuple(p.shape) for p, name in trained.items()}
        size = self.n_components
        self._basis = find_basis(shapes, size, self._path, self._folder, self._timeout).float()
        sample = self._basis[:, :: max(1, self._basis.shape[1] // _SAMPLED_COLUMNS)]
        self._basis_id = hashlib.sha256(sample.contiguous().numpy().tobytes()).hexdigest()[:12]
        self.inverse_hessian = torch.eye(size, dtype=torch.float64, device="cpu")
        self._last_step = self.inverse_hessian.new_zeros(size)
        self._last_gradient: Tensor | None = None
        self._residual = self._basis.new_zeros(self._basis.shape[1])
        self.step_size, self._accepted = 0.0, 0
        self._closure: Closure | None = None
        self._report()

    def _report(self) -> None:
        self.report_applied(
            f"replaces the optimizer, in {len(self._basis)} of {self._basis.shape[1]:,} dimensions"
            f"; the line search has accepted {self._accepted} steps"
        )

    def shared_settings(self) -> dict[str, Any]:
        return {**super().shared_settings(), "basis": self._basis_id}

    def run_closure(self, closure: Callable[[], Any]) -> Any:
        self._closure = Closure(self.context, closure)
        return self._closure.run()

    def after_update(self) -> None:
        self._closure = None

    def gradients_ready(self, update: Update) -> None:
        if (closure := self._closure) is None:
            raise ConfigError("dim_reduce cannot flush before a call of optimizer.step(closure).")
        device = self._weights[0].device
        self._basis, self._residual = self._basis.to(device), self._residual.to(device)
        with torch.autocast(device.type, enabled=False):
            gradient = self._flat(
                [torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights]
            )
            reduced = (self._basis @ gradient).cpu().double()
            inverse = self.inverse_hessian
            if self._last_gradient is not None:
                inverse = bfgs_inverse(inverse, self._last_step, reduced - self._last_gradient)
            direction = -inverse @ reduced
            move, explained = torch.stack([direction, reduced]).to(self._basis) @ self._basis
        start = [weight.clone() for weight in self._weights]
        try:
            loss = closure.present_loss() if update.flushing else closure.first_loss()
            size = self._search(closure, start, move, loss, float(reduced @ direction))
        except BaseException:
            torch._foreach_copy_(self._weights, start)
            raise
        self.step_size = size
        if size:
            self.inverse_hessian, self._last_gradient = inverse, reduced
            self._last_step, self._accepted = size * direction, self._accepted + 1
        self._residual.mul_(self.gamma).add_(gradient.sub_(explained))
        self._place(start, move.mul_(size).sub_(self._residual, alpha=self.alpha), 1.0)
        self._report()

    def _search(
        self, closure: Closure, start: list[Tensor], move: Tensor, loss: float, slope: float
    ) -> float:
        for size in (1.0, self.rho):
            self._place(start, move, size)
            if closure.present_loss() < loss + self.sigma * size * slope:
                return size
        return 0.0

    def _flat(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.to_dense().to(self._basis).reshape(-1) for tensor in tensors])

    def _place(self, start: list[Tensor], move: Tensor, size: float) -> None:
        for weight, old, piece in zip(self._weights, start, pieces_of(move, start), strict=True):
            torch.add(old, piece.to(old.device), alpha=size, out=weight)

    def state_dict(self) -> dict[str, Any]:
        return {
            "basis": self._basis_id,
            "inverse_hessian": self.inverse_hessian,
            "last_step": self._last_step,
            "last_gradient": self._last_gradient,
            "residual": self._residual,
            "accepted": self._accepted,
        }

    def check_state(self, state: dict[str, Any]) -> None:
        if missing := self.state_dict().keys() - state.keys():
            raise KeyError(missing.pop())
        if state["basis"] != self._basis_id:
            raise ValueError(
                "The checkpoint's dim_reduce state belongs to another basis. Resume with the same "
                "pca_mat_path or snapshots, and the same n_components."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inverse_hessian, self._last_step = (
            state["inverse_hessian"].cpu(),
            state["last_step"].cpu(),
        )
        last = state["last_gradient"]
        self._last_gradient = None if last is None else last.cpu()
        self._residual, self._accepted = state["residual"].clone(), state["accepted"]
        self._report()
