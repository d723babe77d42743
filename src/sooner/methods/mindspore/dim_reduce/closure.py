"""Runs the user's closure again, for the loss of the same batch at other weights."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sooner.errors import ConfigError
from sooner.profile.randomness import Generators
from sooner.runtime.context import Context


class _WithoutBackward(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            return None
        return func(*args, **(kwargs or {}))


class Closure:
    """Losses are means over the workers, so every worker must ask for them."""

    def __init__(self, context: Context, closure: Callable[[], Any]) -> None:
        self._context, self._closure = context, closure

    def run(self) -> Any:
        """The real pass, with its gradients."""
        self._generators = Generators(self._context.model)
        self._random_states = self._generators.states()
        with torch.enable_grad():
            result = self._closure()
        is_loss = result.numel() == 1 if isinstance(result, Tensor) else isinstance(result, float)
        if not is_loss:
            raise ConfigError(
                f"The closure must return the loss, one number. It gave {result!r:.80}."
            )
        self._first_loss = result.detach() if isinstance(result, Tensor) else result
        return result

    def first_loss(self) -> float:
        return self._mean(self._first_loss)

    def present_loss(self) -> float:
        """One forward pass with the first one's random draws. Buffers and generators stay."""
        model = self._context.model
        with torch.no_grad(), ExitStack() as restore:
            restore.callback(self._generators.restore, self._generators.states())
            for buffer in model.buffers():
                restore.callback(buffer.copy_, buffer.clone())
            if (ddp := self._context.ddp) is not None:
                restore.callback(setattr, ddp, "require_forward_param_sync", True)
                ddp.require_forward_param_sync = False
            self._generators.restore(self._random_states)
            with _WithoutBackward():
                loss = self._closure()
        return self._mean(loss)

    def _mean(self, loss: Any) -> float:
        if (collectives := self._context.collectives) is None:
            return float(loss)
        total = collectives.sum(
            torch.tensor([float(loss)], dtype=torch.float64, device=collectives.device)
        )
        return float(total) / collectives.size
