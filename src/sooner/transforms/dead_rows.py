"""Leaves out padding, repeated prefixes, and the rows of a head that no loss reads."""

import dataclasses
import functools
import itertools
from typing import Any

from torch import nn

from sooner._torch_private import compiled_call_of
from sooner.hardware.devices import free_memory
from sooner.profile.profile import Profile
from sooner.runtime.events import Update
from sooner.runtime.interception import Around, intercept_method
from sooner.runtime.technique import AUTO
from sooner.runtime.wrappers import ANY_MODE
from sooner.transforms.base import Choice, Transform
from sooner.transforms.folding import (
    Folder,
    Habits,
    attention_blocks,
    feeds_custom_code,
    wide_heads,
    work_in,
)

# Folding one block takes about as long as so many multiplications of its forward pass do, with
# their backward pass: on a CPU, and by estimate on an accelerator.
_OVERHEAD = {"cpu": 2e7, "other": 2e9}
# Smaller logits take less time than putting them off does.
_LEAST_LOGITS = {"cpu": 1 << 21, "other": 1 << 25}
_SHARE_OF_FREE_MEMORY = 1 / 4


class DeadRows(Transform):
    """The model's own blocks run on fewer rows. Whatever is read after all is computed then."""

    name = "dead_rows"

    def set_up(self) -> None:
        super().set_up()
        # They outlast a plan, and a checkpoint holds them, since dropout's masks depend on them.
        self._habits = {
            mode: Habits(keeps_masks=not mode[1])
            for mode in itertools.product((False, True), repeat=2)
        }

    def choose(self, profile: Profile) -> Choice:
        if self.context.is_compiled_by_user:
            return self.off("you compile the whole model; compile its blocks one by one instead")
        model, kind = profile.model, "cpu" if profile.device.type == "cpu" else "other"
        self._least_saving = _OVERHEAD[kind] if self.use == AUTO else None
        self._device, self._groups = profile.device, attention_blocks(model, profile.trace)
        least_logits = _LEAST_LOGITS[kind] if self.use == AUTO else 1
        heads = [] if self.context.is_sharded else wide_heads(profile, least_logits)
        reason, has_blocks = self._reason_against_blocks(profile), bool(self._groups)
        self._groups, self._heads = [] if reason else self._groups, heads
        if reason and not heads:
            return self.off(reason if has_blocks else f"{reason}, and no wide head")
        names = [name for group in self._groups for name in group]
        blocks = set(map(model.get_submodule, names))
        weights = sum(weight.nbytes for block in blocks for weight in block.parameters())
        self._room = _SHARE_OF_FREE_MEMORY * free_memory(profile.device)
        self._reason_for_padding = ""
        if feeds_custom_code(profile.trace, blocks):
            self._reason_for_padding = "a custom function reads its padding"
        if self.context.is_sharded and weights > self._room:
            self._reason_for_padding = "a copy of the gathered weights would not fit"
        parts = [f"{len(names)} blocks"] * bool(names) + ["the head"] * bool(heads)
        detail = " and ".join(parts) + f" alone, since {reason}" * bool(reason)
        return Choice(True, detail, (*names, *heads))

    def _reason_against_blocks(self, profile: Profile) -> str | None:
        has_tokens = any(op.name == "embedding" and op.from_input for op in profile.trace.ops)
        if not self._groups:
            return "the model has no block with attention"
        if self._least_saving is None:
            return None
        if not has_tokens and sum(tensor.ndim > 1 for tensor in profile.inputs.tensors) < 2:
            return "the model gets neither tokens nor a mask"
        blocks = {profile.model.get_submodule(name) for group in self._groups for name in group}
        is_large = work_in(profile, blocks) > 4 * self._least_saving * len(blocks)
        return None if is_large or self.resumed else "the model's blocks are too small to repay it"

    def apply(self, choice: Choice) -> None:
        model, is_sharded = self.context.model, self.context.is_sharded
        self._folder = folder = Folder(
            model, self._habits, self._least_saving, self._room, is_sharded
        )
        for habits in self._habits.values():
            habits.keeps_padding = habits.keeps_padding or self._reason_for_padding
            if is_sharded and self._reason_for_padding:
                habits.keep_all(self._reason_for_padding)
        folder.wrap_blocks(self._groups, self._intercept)
        for head in map(model.get_submodule, self._heads):
            self._intercept(head, functools.partial(folder.around_head, head))
        self.wrap_passes(folder.around_pass, ANY_MODE)
        self.listen(self.context.wrappers.on_gradients, self._describe)

    def _intercept(self, module: nn.Module, around: Around) -> None:
        if name := compiled_call_of(module):
            self.undo.callback(intercept_method(module, name, around))
        else:
            self.intercept(module, around, ANY_MODE)

    def _describe(self, update: Update) -> None:
        outcomes = self._folder.outcomes
        if outcome := outcomes.get((True, True), outcomes.get((False, True))):
            self.applied = self._folder.has_acted
            self.detail = f"{self.choice.detail}; {outcome.description}"

    def state_dict(self) -> dict[str, Any]:
        habits = [[list(mode), dataclasses.asdict(own)] for mode, own in self._habits.items()]
        return super().state_dict() | ({"habits": habits} if self.is_on else {})

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state if "choice" in state else {})
        _habits_in(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state if "choice" in state else {})
        self._habits.update(_habits_in(state))


def _habits_in(state: dict[str, Any]) -> dict[tuple[bool, ...], Habits]:
    return {tuple(mode): Habits(**own) for mode, own in state.get("habits", ())}
