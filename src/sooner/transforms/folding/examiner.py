"""Examines and checks each kind of call once, for all blocks that are alike."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from sooner._torch_private import compiled_call_of, hook_tables, without_compiler
from sooner.errors import summarize
from sooner.transforms.folding.anatomy import Anatomy, examine
from sooner.transforms.folding.axes import Unfoldable
from sooner.transforms.folding.check import difference
from sooner.transforms.folding.route import Route
from sooner.transforms.module_state import State, States

_MOST_KINDS = 24


@dataclass
class Findings:
    """Those of all blocks of one model."""

    # By the group of blocks, and then by the kind of call. A string says why it runs plain.
    anatomies: dict[int, dict[Hashable, Anatomy | str]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    differences: dict[Hashable, str | None] = field(default_factory=dict)


def _detached(weight: Tensor) -> Tensor:
    return weight.detach() if weight.requires_grad else weight


@contextlib.contextmanager
def _as_examined(state: State, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """In inference mode, operators such as `linear` would not be taken apart."""
    with state.modes(tensors)._replace(is_inference=False).restored():
        yield [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]


class Examiner:
    """Of one block."""

    def __init__(self, block: nn.Module, group: int, findings: Findings) -> None:
        self._block = without_compiler(block)
        # Then its own hooks run inside the wrapper, and its parts are not called one by one.
        self.is_compiled = self._block is not block or compiled_call_of(block) is not None
        self._states, self._anatomies = States(self._block), findings.anatomies[group]
        self._differences = findings.differences
        self._first_numbers: tuple[int, ...] | None = None

    def state(self) -> State:
        if (state := self._states.current()) is None:
            raise Unfoldable("its attributes change from call to call")
        if state.refusal:
            raise Unfoldable(state.refusal)
        if self.is_compiled and any(hook_tables(self._block)):
            raise Unfoldable("it is compiled with a hook, which has to see the usual shapes")
        return state

    def anatomy(
        self,
        state: State,
        signature: Hashable,
        outline: Hashable,
        tensors: list[Tensor],
        stream: int,
        memory: int | None,
    ) -> Anatomy:
        build, numbers = state.build
        if self._first_numbers is None:
            self._first_numbers = numbers
        key = (
            build,
            None if numbers == self._first_numbers else numbers,
            signature,
            self.is_compiled,
        )
        if key not in self._anatomies:
            if len(self._anatomies) >= _MOST_KINDS:
                raise Unfoldable("its arguments or settings change from call to call")
            self._anatomies[key] = self._examine(state, outline, tensors, stream, memory)
        if isinstance(found := self._anatomies[key], str):
            raise Unfoldable(found)
        return found

    def _examine(
        self,
        state: State,
        outline: Hashable,
        tensors: list[Tensor],
        stream: int,
        memory: int | None,
    ) -> Anatomy | str:
        """An error of the block's own comes again when it runs plain, and then reaches the user."""
        try:
            with _as_examined(state, tensors) as tensors:
                make = functools.partial(state.private_copy, _detached)
                anatomy = examine(make, outline, tensors, stream, memory)
            return replace(anatomy, parts=[]) if self.is_compiled else anatomy
        except Unfoldable as reason:
            return str(reason)
        except Exception as error:
            return f"it could not be examined ({summarize(error)})"

    def difference(
        self, state: State, route: Route, outline: Hashable, tensors: list[Tensor]
    ) -> str | None:
        folded, layout = route.folded, route.layout
        shape = folded and (folded.shape[0] > 1, folded.shape[1] == folded.batch_shape[1])
        key = route.anatomy, shape, tuple(route.parts), layout.shares, bool(layout.missing.any())
        if key not in self._differences:
            with _as_examined(state, tensors) as tensors:
                block = state.private_copy(_detached)
                self._differences[key] = difference(block, route, outline, tensors)
        return self._differences[key]
