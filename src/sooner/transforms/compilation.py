"""`torch.compile`, for runs that are long enough to repay it."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from sooner._torch_private import next_node_number, running_node_number
from sooner.autotune.hardware import unsafe_in_channels_last
from sooner.autotune.method import Conditions
from sooner.profile.pytree import leaves
from sooner.profile.repeats import Repeats, repeated_blocks
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call
from sooner.runtime.interception import Around
from sooner.transforms.compiling import (
    Compiling,
    is_value,
    new_compiler,
    seconds_to_compile,
)

BLOCKS = "blocks"
_NO_BLOCKS = "the model repeats no block"
_FREEZING = "every freezing depth would need a compilation of the whole model"
# A block may be frozen, the first that is trained, or a later one.
_VARIANTS_UNDER_FREEZING = 3
_KEPT_PASSES = 1024


class Compile(Compiling):
    """The choice "blocks" compiles each repeated block once, and True the whole pass.

    Either is compiled for the first batch's shapes, and other shapes run eagerly, so that a last,
    smaller batch costs nothing. If shapes often differ, it is compiled once for any shape.
    """

    name = "compile"
    choices = (False, True, BLOCKS)
    needless_beside = ("cuda_graphs",)
    fails_when_sharded = "compile each block yourself, before fully_shard"

    def set_up(self) -> None:
        super().set_up()
        self._compilers: dict[Hashable, Around] = {}
        self._repeats: list[Repeats] = []
        self._owners: dict[nn.Module, Hashable] = {}
        # For recent passes: the number of the first autograd node, and whether it is compiled.
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_KEPT_PASSES)
        # The same for the running pass.
        self._is_compiled: bool | None = None

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._repeats = repeated_blocks(dry_run.model, trace)
        self._would_crash = bool(unsafe_in_channels_last(dry_run.model, trace, dry_run.device))
        if reason := super().obstacle(dry_run, trace):
            return reason
        if self.choice == BLOCKS and not self._repeats:
            return _NO_BLOCKS
        if self.context.has_freezing and (self.choice is True or not self._repeats):
            return _FREEZING
        return None

    def ways(self, conditions: Conditions) -> Sequence[Any] | str:
        if self._would_crash:
            return "on a CPU, Inductor's layout can crash a narrow, strided convolution"
        return [BLOCKS] * bool(self._repeats) + [True] * (not self.context.has_freezing)

    def seconds_to_try(self, choice: Any) -> float:
        if choice is True:
            return seconds_to_compile(self.operators)
        variants = _VARIANTS_UNDER_FREEZING if self.context.has_freezing else 1
        return seconds_to_compile(variants * sum(repeats.operators for repeats in self._repeats))

    @property
    def scope(self) -> str:
        if self.choice != BLOCKS or not self.is_installed:
            return ""
        inside = sum(repeats.operators * len(repeats.blocks) for repeats in self._repeats)
        count = sum(len(repeats.blocks) for repeats in self._repeats)
        return f"{count} blocks with {min(1, inside / self.operators):.0%} of the operators"

    def install(self, undo: ExitStack) -> None:
        super().install(undo)
        for repeats in self._repeats if self.choice == BLOCKS else ():
            for block in repeats.blocks:
                trained = [p for p in block.parameters() if p.requires_grad]
                freezable = trained if self.context.has_freezing else []
                around = functools.partial(self._run_block, repeats, block, freezable)
                undo.callback(self.context.intercept(block, around))

    def before_forward(self, call: Call) -> None:
        is_compiled = self.may_compile(call) and not call.is_compiled
        if self.choice == BLOCKS:
            call.scope.callback(setattr, self, "_is_compiled", self._is_compiled)
            self._is_compiled = is_compiled
            call.is_compiled |= is_compiled
            if not call.recomputing:  # that is in a thread of autograd's, with other numbers
                self._recent.append((next_node_number(), is_compiled))
        elif is_compiled:
            call.args, call.kwargs = (call.function, call.args, call.kwargs), {}
            call.function, call.is_compiled = self._compiler_of(None), True

    def _compiler_of(self, owner: Hashable) -> Around:
        key = (owner, self.shapes_change)
        if key not in self._compilers:
            self._compilers[key] = new_compiler(dynamic=self.shapes_change)
        return self._compilers[key]

    def _run_block(
        self,
        repeats: Repeats,
        block: nn.Module,
        freezable: list[nn.Parameter],
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if torch.compiler.is_compiling() or not self._is_pass_compiled():
            return forward(*args, **kwargs)
        if len({parameter.requires_grad for parameter in freezable}) > 1:
            return forward(*args, **kwargs)  # each cut through a block would be compiled anew
        if block not in self._owners:
            # A block looks up its own part of an object such as a key-value cache. Torch would
            # stop after eight such variants, so each is traced apart; they still share kernels.
            is_shared = all(map(is_value, leaves((args, kwargs))))
            self._owners[block] = repeats.blocks[0] if is_shared else (block, "alone")
        return self._compiler_of(self._owners[block])(forward, args, kwargs)

    def _is_pass_compiled(self) -> bool:
        """Checkpointing must repeat a block as its own pass ran it, which may not be the last."""
        if self._is_compiled is not None:
            return self._is_compiled
        node = running_node_number() or 0
        return next(
            (compiled for first, compiled in reversed(self._recent) if first <= node), False
        )
