"""Wraps a model's pass, its embeddings and its blocks."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import (
    global_hook_tables,
    has_saved_tensor_hooks,
    in_autograd_function,
    is_being_transformed,
    running_node_number,
)
from sooner.profile.pytree import tensors_in
from sooner.profile.randomness import default_generators
from sooner.transforms.folding.block import Block, Intercept
from sooner.transforms.folding.examiner import Examiner, Findings
from sooner.transforms.folding.head import Head, private_operands
from sooner.transforms.folding.logits import waiting_logits
from sooner.transforms.folding.passes import Habits, Outcome, Pass, Passes
from sooner.transforms.stand_in import StandIn

# Each output that a loop collects holds a copy of the trained weights.
_MOST_WAITING_PASSES = 8
# Of those that drew random numbers.
_REMEMBERED_PASSES = 4096


class Folder:
    """Its methods that begin with `around` go around the pass, an embedding and a head.

    A block leaves rows out if that saves `least_saving` multiplications, or with None whenever it
    can. Copies of the weights may take `room` bytes.
    """

    def __init__(
        self,
        model: nn.Module,
        habits: dict[tuple[bool, ...], Habits],
        least_saving: float | None,
        room: float,
        is_sharded: bool,
    ) -> None:
        # Both are by the model's flag `training`, and by whether the pass has gradients.
        self.habits = habits
        self.outcomes: dict[tuple[bool, ...], Outcome] = {}
        self.has_acted = False
        self._model, self._passes = model, Passes()
        # By the generators' state at its start: the habits of a pass. They decide its layout, and
        # so its dropout masks, which a pass that starts from the same state has to get again.
        self._earlier: dict[int, Habits] = {}
        self._least_saving, self._room, self._is_sharded = least_saving, room, is_sharded

    def wrap_blocks(self, groups: Sequence[Sequence[str]], intercept: Intercept) -> None:
        """`groups` has the names of the blocks, and those in one group run the same operators."""
        findings, inside = Findings(), set[nn.Module]()
        for index, group in enumerate(groups):
            for name in group:
                module = self._model.get_submodule(name)
                examiner = Examiner(module, index, findings)
                block = Block(name, module, examiner, self._passes, intercept, self._least_saving)
                intercept(module, block.around)
                inside.update(module.modules())
        for module in self._model.modules() if inside else ():
            if isinstance(module, nn.Embedding) and module not in inside:
                intercept(module, self._around_embedding)

    def around_pass(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._passes.running.current is not None:
            return forward(*args, **kwargs)
        passes, mode = self._passes, (self._model.training, torch.is_grad_enabled())
        if has_saved_tensor_hooks() or running_node_number() is not None or is_being_transformed():
            reason = "a checkpoint or a function transform encloses the whole pass"
        else:
            reason = "a hook on all modules has to see the usual shapes" * any(global_hook_tables())
        if reason:
            self.outcomes[mode] = Outcome(reasons={"": reason})
            return forward(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        generators = default_generators([*inputs, *itertools.islice(self._model.parameters(), 1)])
        start = _digest(generators)
        habits = copy.copy(self._earlier[start]) if start in self._earlier else self.habits[mode]
        sizes = [tape.copied_bytes for tape in passes.waiting if not tape.is_read]
        if len(sizes) >= _MOST_WAITING_PASSES or sum(sizes) + max(sizes, default=0) > self._room:
            habits.keep_all("the loop holds on to many outputs")
        if len(passes.heads) >= _MOST_WAITING_PASSES:
            habits.reads_logits = True
        before, current = copy.copy(habits), Pass(inputs, habits, self._is_sharded)
        passes.running.current = current
        passes.logs.add(current.log)
        try:
            return forward(*args, **kwargs)
        finally:
            passes.running.current = None
            if start not in self._earlier and _digest(generators) != start:
                self._remember(start, before, mode)
            if tape := current.end(self._room):
                passes.waiting.add(tape)
            habits.learn(current.outcome)
            self.has_acted |= current.outcome.has_acted
            if current.outcome.has_looked:
                self.outcomes[mode] = current.outcome

    def _remember(self, start: int, habits: Habits, mode: tuple[bool, bool]) -> None:
        self._earlier[start] = habits
        if len(self._earlier) > _REMEMBERED_PASSES:
            del self._earlier[next(iter(self._earlier))]
        # A gradient cache repeats any number of passes that had no gradients.
        self.habits[mode[0], True].keeps_masks |= not mode[1]

    def around_head(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        current = None if torch.compiler.is_compiling() else self._passes.running.current
        if current is None or current.habits.reads_logits or kwargs or len(args) != 1:
            return forward(*args, **kwargs)
        hidden = args[0]
        is_usual = type(hidden) in (Tensor, StandIn) and not hidden.is_nested and hidden.ndim > 1
        if not is_usual or has_saved_tensor_hooks() or in_autograd_function():
            return forward(hidden)
        # Copying the weight has to cost little beside the logits.
        rows = hidden.numel() // layer.in_features
        least_rows = 1 if self._least_saving is None else layer.in_features // 4
        if rows < least_rows or not (operands := private_operands(hidden, layer)):
            return forward(hidden)
        self._passes.heads.add(head := Head(operands, current.habits.note_waste))
        current.outcome.has_waiting_logits = True
        return waiting_logits(head)

    def _around_embedding(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        rows = forward(*args, **kwargs)
        current = None if torch.compiler.is_compiling() else self._passes.running.current
        if current and args and type(rows) is Tensor and rows.shape[:-1] == args[0].shape:
            current.lookups.add(rows, args[0])
        return rows


def _digest(generators: list[torch.Generator]) -> int:
    return hash(tuple([generator.get_state().numpy().tobytes() for generator in generators]))
