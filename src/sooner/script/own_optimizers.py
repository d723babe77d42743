"""Loops that update their weights without a torch optimizer, as those of Keras and fastai do."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# The backward passes through which a module's weights may stand still, as in accumulation.
_PATIENCE = 64
_PASSES_WITHOUT_MODULE, _SAMPLED = 3, 256


class StandIn(Optimizer):
    """Steps after each backward pass, and changes nothing. The script never sees it."""

    def __init__(self, model: nn.Module) -> None:
        # The usual constructor imports torch's compiler, which such a script may never need.
        groups = [{"params": list(model.parameters())}]
        Optimizer.__setstate__(
            self, {"defaults": {}, "state": collections.defaultdict(dict), "param_groups": groups}
        )

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        return None


def _probes(module: nn.Module) -> list[nn.Parameter]:
    trained = [weight for weight in module.parameters() if weight.requires_grad and weight.is_leaf]
    return trained[:1] + trained[1:][-1:]


def _samples(module: nn.Module) -> list[Tensor]:
    return [weight.detach().flatten()[:_SAMPLED].clone() for weight in _probes(module)]


class OwnOptimizers:
    """A module counts as trained once its weights have moved between two of its passes."""

    def __init__(self) -> None:
        self.stand_ins: weakref.WeakSet[StandIn] = weakref.WeakSet()
        self._reached: dict[weakref.ref[StandIn], None] = {}
        # By their ids: the modules that are judged, or are part of one that is.
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._samples: dict[int, list[Tensor]] = {}
        # Backward passes since the search began, and whether it has ever met a module.
        self._passes, self._has_met_module = 0, False
        self.is_looking = False

    def after_backward(self) -> str | None:
        """In a script without a torch optimizer. Returns, once, why nothing can be boosted."""
        reached, self._reached = self._reached, {}
        for reference in reached:
            if (stand_in := reference()) is not None and stand_in in self.stand_ins:
                stand_in.step()
        if reached and not self._samples:
            self._passes, self.is_looking = 0, False
            return None
        self._passes += 1
        self.is_looking = self._passes < _PATIENCE
        if self._passes == _PASSES_WITHOUT_MODULE and not self._has_met_module:
            return "the loop calls no torch module with weights to train"
        if self._passes == _PATIENCE:
            self._samples.clear()
            if self._has_met_module and not self.stand_ins:
                return f"no module's weights have changed in {_PATIENCE} backward passes"
        return None

    def stand_in_for(self, module: nn.Module) -> StandIn | None:
        """Before a pass with gradients. Outer modules come first."""
        if id(module) not in self._known:
            self._known.update({id(inner): inner for inner in module.modules()})
            if samples := _samples(module):
                self._samples[id(module)], self._has_met_module = samples, True
                weakref.finalize(module, self._samples.pop, id(module), None)
            return None
        before = self._samples.get(id(module))
        if before is None or all(map(_is_same, before, _samples(module))):
            return None
        del self._samples[id(module)]
        self.stand_ins.add(stand_in := StandIn(module))
        reference = weakref.ref(stand_in)
        for weight in _probes(module):
            weight.register_post_accumulate_grad_hook(lambda _: self._reached.setdefault(reference))
        return stand_in


def _is_same(before: Tensor, now: Tensor) -> bool:
    return before.shape == now.shape and torch.equal(before, now.to(before))
