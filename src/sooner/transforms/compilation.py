"""`torch.compile`, for runs that are long enough to repay it."""

import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from sooner._torch_private import in_backward, next_node_number, running_node_number
from sooner.profile.products import CONVOLUTION_NAMES
from sooner.profile.profile import Profile
from sooner.profile.pytree import is_value, leaves
from sooner.profile.repeats import Repeats, repeated_blocks
from sooner.profile.sandbox import Inputs
from sooner.runtime.interception import Around
from sooner.runtime.wrappers import Kind
from sooner.transforms.base import Choice
from sooner.transforms.compiling import Compiling, new_compiler
from sooner.transforms.kernel_faults import unsafe_in_channels_last

BLOCKS = "blocks"
# Inductor's first compilation on two CPU cores, fitted to networks of 70 to 250 operators.
_BASE_SECONDS, _SECONDS_PER_OPERATOR = 20, 0.25
# A block may be frozen, the first that is trained, or a later one.
_VARIANTS_UNDER_FREEZING = 3
_KEPT_PASSES = 1024


class Compile(Compiling):
    """The choice "blocks" compiles each repeated block once, and True the whole pass.

    Other shapes than the first batch's run eagerly, so that a last, smaller batch costs nothing.
    """

    name = "compile"
    choices = (False, True, BLOCKS)
    fails_when_sharded = "compile each block yourself, before fully_shard"

    def set_up(self) -> None:
        super().set_up()
        self._compilers: dict[Hashable, Around] = {}
        self._owners: dict[nn.Module, Hashable] = {}
        # For recent passes: the number of the first autograd node, and whether it is compiled.
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_KEPT_PASSES)

    def reopen(self) -> None:
        super().reopen()
        # For the search: whether it may still decide, and each way's seconds of compiling.
        self.is_open, self.ways = False, dict[Any, float]()
        # In a trial, whether the present update is an eager one.
        self.is_resting = False

    def choose(self, profile: Profile) -> Choice:
        had_won = self.is_on and not self.is_open and self.choice
        self._repeats = repeated_blocks(profile.model, profile.trace)
        self._operators, self.is_open = len(profile.trace.ops), False
        self.ways, self._is_folded = self._ways(), bool(profile.chosen.get("dead_rows"))
        if self.context.is_compiled_by_user:
            return self.off("you compile the model yourself")
        if self.wanted not in (None, *self.ways) or not self.ways:
            if self.wanted == BLOCKS:
                return self.off("the model repeats no block")
            return self.off("every freezing depth would need a compilation of the whole model")
        if self.wanted is not None:
            return self.choice_of(self.wanted, "")
        if reason := self._refusal(profile):
            return self.off(reason)
        if not self.must_pay:
            return self.choice_of(min(self.ways, key=self.ways.__getitem__), "")
        self.is_open = not had_won
        return had_won or self.off("it waits for the time of an update")

    def _ways(self) -> dict[Any, float]:
        variants = _VARIANTS_UNDER_FREEZING if self.context.has_freezing else 1
        operators: dict[Any, int] = {} if self.context.has_freezing else {True: self._operators}
        if self._repeats:
            operators[BLOCKS] = variants * sum(repeats.operators for repeats in self._repeats)
        return {way: _BASE_SECONDS + _SECONDS_PER_OPERATOR * n for way, n in operators.items()}

    def _refusal(self, profile: Profile) -> str | None:
        if profile.creates_graph or any(tensor.requires_grad for tensor in profile.inputs.tensors):
            return "the loop may take second derivatives, which compiled code lacks"
        if unsafe_in_channels_last(profile.model, profile.trace, profile.device):
            return "on a CPU, Inductor's layout can crash a narrow, strided convolution"
        if profile.chosen.get("cuda_graphs"):
            return "the passes are CUDA graphs already"
        if not self.must_pay:
            return None
        if torch.are_deterministic_algorithms_enabled():
            return "deterministic algorithms were asked for, and a trial would not repeat"
        if profile.device.type != "cpu":
            return None
        work = {op: product.multiplications for op, product in profile.products.items()}
        if 2 * sum(work[op] for op in work if op.name in CONVOLUTION_NAMES) > sum(work.values()):
            return "on a CPU, compiled convolutional networks are no quicker"
        return (
            "compiled code would draw other dropout masks"
            if profile.chosen.get("dropout")
            else None
        )

    def choice_of(self, way: Any, note: str) -> Choice:
        if way is True:
            return Choice(True, "; ".join(filter(None, ("the whole pass", note))))
        inside = sum(repeats.operators * len(repeats.blocks) for repeats in self._repeats)
        count = sum(len(repeats.blocks) for repeats in self._repeats)
        where = f"{count} blocks with {min(1, inside / self._operators):.0%} of the operators"
        return Choice(BLOCKS, "; ".join(filter(None, (where, note))))

    def stand_aside(self, reason: str, *, for_good: bool = False) -> None:
        self.is_open &= not for_good
        super().stand_aside(reason, for_good=for_good)

    def apply(self, choice: Choice) -> None:
        super().apply(choice)
        if choice.value is True:
            return self.wrap_passes(self._run_pass)
        for repeats in self._repeats:
            for block in repeats.blocks:
                trained = [p for p in block.parameters() if p.requires_grad]
                freezable = trained if self.context.has_freezing else []
                self.intercept(block, functools.partial(self._run_block, repeats, block, freezable))

    def _note_pass(self, kind: Kind, inputs: Inputs) -> None:
        super()._note_pass(kind, inputs)
        if kind == Kind.TRAINING:
            self._recent.append((next_node_number(), False))

    def _is_compiled(self) -> bool:
        """Checkpointing must repeat a part as its own pass ran it, which may not be the last."""
        if in_backward():
            node = running_node_number() or 0
            return next((was for first, was in reversed(self._recent) if first <= node), False)
        is_compiled = self.may_compile and not self.is_resting and bool(self._recent)
        if is_compiled:
            self._recent[-1] = self._recent[-1][0], True
        return is_compiled

    def _compiler_of(self, owner: Hashable) -> Around:
        is_dynamic = self.shapes_change or (self._is_folded and owner is not None)
        key = (owner, is_dynamic)
        if key not in self._compilers:
            # With torch's own random numbers, an eager replay of a pass gets the same ones.
            options = {"fallback_random": True}
            self._compilers[key] = new_compiler(dynamic=is_dynamic, options=options)
        return self._compilers[key]

    def _run_pass(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._is_compiled():
            return forward(*args, **kwargs)
        return self._compiler_of(None)(forward, args, kwargs)

    def _run_block(
        self,
        repeats: Repeats,
        block: nn.Module,
        freezable: list[nn.Parameter],
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if torch.compiler.is_compiling() or not self._is_compiled():
            return forward(*args, **kwargs)
        if len({parameter.requires_grad for parameter in freezable}) > 1:
            return forward(*args, **kwargs)  # each cut through a block would be compiled anew
        if block not in self._owners:
            # A block looks up its own part of an object such as a key-value cache. Torch would
            # stop after eight such variants, so each is traced apart; they still share kernels.
            is_shared = all(map(is_value, leaves((args, kwargs))))
            self._owners[block] = repeats.blocks[0] if is_shared else (block, "alone")
        return self._compiler_of(self._owners[block])(forward, args, kwargs)

    def state_dict(self) -> dict[str, Any]:
        """A choice that may still change is left out."""
        return {} if self.is_open else super().state_dict()
