"""Sees the backward pass, which the loop starts itself, from hooks on the model's outputs."""

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import after_backward, running_loss
from sooner.profile.pytree import tensors_in
from sooner.profile.sandbox import Inputs
from sooner.runtime.events import Backward, Batch
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.stopwatch import Stopwatch
from sooner.runtime.tuning import Tuning


@dataclass(eq=False)
class _Pass:
    """Only the autograd graph holds it, so it dies with an output that the loop lets go of."""

    # None once a backward pass has gone through it.
    inputs: Inputs | None
    batch: Batch
    thread: int = field(default_factory=threading.get_ident)


class BackwardPasses:
    def __init__(
        self, pipeline: Pipeline, tuner: Tuning | None, stopwatch: Stopwatch, *, is_sharded: bool
    ) -> None:
        self._tuner = tuner
        self._pipeline, self._stopwatch, self._is_sharded = pipeline, stopwatch, is_sharded
        # The passes that the running backward pass has reached.
        self._reached: dict[_Pass, None] = {}
        self._root: Tensor | None = None
        self._creates_graph = False
        self._waiting: list[weakref.ref[_Pass]] = []
        # Since the last update: the passes that were backpropagated, and the last one's loss.
        self.batches: list[Batch] = []
        self.loss: Tensor | None = None

    def watch(self, inputs: Inputs, batch: Batch, output: Any) -> None:
        watched = _Pass(inputs, batch)
        self._waiting.append(weakref.ref(watched))
        for tensor in tensors_in(output):
            # On the node, since a tensor with a hook of its own warns when it is saved.
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(functools.partial(self._reach, watched))

    @property
    def is_awaited(self) -> bool:
        return any((seen := ref()) and seen.inputs is not None for ref in self._waiting)

    def forget_abandoned(self) -> None:
        """Between passes: those that were dropped, or whose backward pass has failed."""
        self._reached.clear()
        self._waiting = [ref for ref in self._waiting if ref()]

    def end_update(self) -> None:
        self.batches, self.loss, self._waiting = [], None, []

    def _reach(self, watched: _Pass, gradients: Sequence[Any]) -> None:
        if not self._reached:
            self._stopwatch.end("loss")
            self._root = running_loss(watched.thread)
            self._creates_graph = torch.is_grad_enabled()
            self._pipeline.frozen.clear_flags()
            after_backward(self._end)
        self._reached[watched] = None

    def _end(self) -> None:
        reached, self._reached = self._reached, {}
        root, self._root = self._root, None
        loss, node = (None, None) if root is None else (root.detach(), root.grad_fn)
        self._waiting = [ref for ref in self._waiting if ref() not in reached]
        if not self._is_sharded:  # FSDP2 reads the flags until the update
            self._pipeline.frozen.after_backward()
        self._stopwatch.end("backward")
        for seen in reached:
            if seen.inputs is not None:
                event = Backward(seen.inputs, seen.batch, loss, self._creates_graph, node)
                seen.inputs = None
                self.batches.append(seen.batch)
                self.loss = loss
                for method in self._pipeline.watchers:
                    method.after_backward(event)
                if self._tuner is not None:
                    self._tuner.after_backward(event)
