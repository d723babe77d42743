"""How long a pass would take in plain PyTorch, from a replay of its operators."""

from typing import Any

import torch
import torch.nn.functional as F

from sooner.hardware.devices import free_memory
from sooner.hardware.timings import measure
from sooner.profile.profile import Profile
from sooner.profile.tape import Step, Tape, as_recorded
from sooner.profile.trace import Op

# With activation checkpoints: two forward passes, and a backward pass that takes as long as two.
_FORWARDS_WITH_CHECKPOINTS = 4


def plain_pass_seconds(profile: Profile) -> float | None:
    """With its backward pass. None if it cannot be replayed."""
    tapes = profile.trace.tapes
    if not tapes or profile.weight is None:
        return None
    trained = sum(p.nbytes for p in profile.model.parameters() if p.requires_grad)
    has_room = profile.activation_bytes + trained < free_memory(profile.device) / 2
    is_whole = has_room and not profile.has_checkpoints
    try:
        with torch.inference_mode(False):
            ways: Any = {"plain": lambda: _replay(tapes, is_whole)}
            seconds = measure(profile.device, ways, repeats=2)["plain"] / len(tapes)
    except Exception:  # the model has changed since, or the device is full
        return None
    forwards = _FORWARDS_WITH_CHECKPOINTS if profile.has_checkpoints else 3
    return seconds if is_whole else seconds * forwards


def _replay(tapes: list[Tape[Op]], with_backward: bool) -> None:
    for tape in tapes:
        outputs = tape.replay(_plainly, with_gradients=with_backward).values()
        if ends := [output for output in outputs if output.requires_grad]:
            ends = [end for end in ends if not end.dim()] or ends  # a model's own loss
            torch.autograd.backward(ends, [end.detach() for end in ends])


def _plainly(step: Step[Op], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Cheap dropout is at work even while a pass is recorded."""
    is_ours = getattr(step.function, "__module__", None) == "sooner.functional.dropout"
    return F.dropout(*args, **kwargs) if is_ours else as_recorded(step, args, kwargs)
