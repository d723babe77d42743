"""The base of transforms that run regions of a model under autocast."""

import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from sooner._torch_private import in_autocast_block
from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Op
from sooner.runtime.events import Update
from sooner.runtime.technique import Stage
from sooner.runtime.wrappers import TRAINING_MODE, Kind
from sooner.transforms.base import Choice, Transform
from sooner.transforms.precision import loops
from sooner.transforms.precision.guard import Guard
from sooner.transforms.precision.regions import DOWN, UP, Regions, find_regions
from sooner.transforms.precision.rounding import Rounding, measure_rounding
from sooner.transforms.precision.sensitive import sensitive_operators

REGIONS, PRODUCTS = "regions", "products"
_NO_PRODUCTS = "the model has no large product between its first layer and its output layer"
_UNCHECKED = "its rounding cannot be checked on this model; pin it in the config"
# 16 bits pay if the products have, on average, more multiplications than the first number, plus
# the second for each weight that must be cast.
_BREAK_EVEN = {"cpu": (1 << 21, 48), "other": (1 << 26, 64)}
# How many operators may fail in a replay, and be kept in float32, before a choice is given up.
_MOST_FAILURES = 4


class Precision(Transform):
    """Weights, gradients, the loss and whatever else the loop can see stay float32."""

    stage = Stage.PRECISION
    choices: ClassVar[tuple[Any, ...]] = (False, REGIONS, PRODUCTS)
    minds_hooks = True
    dtype: ClassVar[torch.dtype]

    def slowness(self, device: torch.device) -> str | None:
        """Why this precision is not chosen for `device`."""
        raise NotImplementedError

    def set_up(self) -> None:
        super().set_up()
        self._ladder = [REGIONS, PRODUCTS]
        self._guard: Guard | None = None
        self._resumed_guard: dict[str, Any] = {}

    def choose(self, profile: Profile) -> Choice:
        self._device, self._has_checkpoints = profile.device, profile.has_checkpoints
        self._guard = None
        if reason := self._refusal(profile):
            return self.off(reason)
        if self.wanted is True:
            return Choice(True)
        sensitive, refusal = self.sensitive_operators(profile), self.off(_NO_PRODUCTS)
        for value in self._ladder if self.wanted is None else [self.wanted]:
            if (choice := self._try(profile, value, sensitive)).value:
                return choice
            refusal = choice if refusal.detail == _NO_PRODUCTS else refusal
            if choice.detail == _UNCHECKED:
                break
        return refusal

    def sensitive_operators(self, profile: Profile) -> set[Op]:
        return sensitive_operators(profile)

    def _refusal(self, profile: Profile) -> str | None:
        dtypes = {p.dtype for p in profile.model.parameters() if p.is_floating_point()}
        if others := dtypes - {torch.float32}:
            return f"the model has {others.pop()} weights, so its precision is left to it"
        if len({p.device.type for p in profile.model.parameters()}) > 1:
            return "the model is on several kinds of device, and autocast knows one at a time"
        used = [op for op in profile.products if op.from_weights]
        if profile.trace.is_autocast or (used and all(op.in_autocast_block for op in used)):
            return "your own autocast block decides the precision"
        if profile.is_autocast:
            return "another precision is in use"
        if self.must_pay and (reason := self.slowness(profile.device)):
            return reason
        if self.wanted is None and self.context.has_line_search:
            return "a line search needs a precise loss"
        inside = loops.differentiates_itself(profile.trace)
        if self.wanted is None and (inside or loops.differentiates_inputs(profile.inputs)):
            return loops.DERIVATIVES
        return None

    def _try(self, profile: Profile, value: str, sensitive: set[Op]) -> Choice:
        for _ in range(_MOST_FAILURES):
            smallest = value == PRODUCTS
            regions = find_regions(profile, sensitive, smallest=smallest)
            lowered = [op for op in profile.products if regions.holds(op)]
            if not lowered:
                return self.off(_NO_PRODUCTS)
            if self.must_pay and not _pays(profile, lowered):
                return self.off("the products are too small to repay their casts")
            if not self.is_automatic:
                return _choice_of(profile, value, regions, lowered)
            if self.resumed is not None and self._resumed_guard:
                found: Rounding | None = Rounding(distances=self._resumed_guard["distances"])
            else:
                found = measure_rounding(profile, regions, self.dtype)
            if found is None:
                return self.off(_UNCHECKED)
            if found.failed is None:
                reason = found.fault or self._start_guard(profile, found)
                return self.off(reason) if reason else _choice_of(profile, value, regions, lowered)
            sensitive.add(found.failed)
        return self.off("too many of its operators fail in 16 bits")

    def _start_guard(self, profile: Profile, found: Rounding) -> str | None:
        self._guard = Guard(found.distances, is_on_host=profile.device.type == "cpu")
        self._guard.usual_loss = self._resumed_guard.get("usual_loss", 0.0)
        self._resumed_guard = {}
        return self._guard.fault_in(profile.gradients) if profile.gradients else None

    def apply(self, choice: Choice) -> None:
        wrappers = self.context.wrappers
        self._is_casting, self._rows = False, loops.SharedRows()
        self._due_reason: str | None = None
        self.listen(wrappers.on_pass, self._before_pass)
        for name, edge in choice.edges.items():
            if edge == DOWN:
                self.intercept(name, self._cast_down, TRAINING_MODE)
        for name in choice.places:
            region = functools.partial(self._run_region, choice.edges.get(name) == UP)
            self.intercept(name, region, TRAINING_MODE)
        if any(choice.edges.get(name) != UP for name in choice.places):
            self.wrap_passes(self._cast_outputs, TRAINING_MODE)  # for a branch that was not seen
        if self._guard is not None:
            self.listen(wrappers.on_output, self._guard.gradients.watch)
            self.listen(wrappers.on_gradients, self._after_gradients)

    def tell(self, profile: Profile) -> None:
        super().tell(profile)
        names = [""] if self.choice.value is True else self.choice.places
        profile.regions.update(map(profile.model.get_submodule, names))

    def _run_region(
        self, casts_back: bool, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not self._is_casting:
            return forward(*args, **kwargs)
        # The cache would hand a cast that was made under `no_grad` to a call with gradients.
        with torch.autocast(self._device.type, self.dtype, cache_enabled=False):
            output = forward(*args, **kwargs)
        return map_tensors(self._up, output) if casts_back else output

    def _cast_outputs(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return map_tensors(self._up, output) if self._is_casting else output

    def _cast_down(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return output.to(self.dtype) if self._is_casting else output

    def _up(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == self.dtype else tensor

    def _before_pass(self, kind: Kind, inputs: Inputs) -> None:
        if kind in TRAINING_MODE:
            self._is_casting = not in_autocast_block()
        if self._guard is None or kind == Kind.WITHOUT_GRADIENTS or not inputs.tensors:
            return
        has_trained, is_training = self._rows.trained is not None, kind == Kind.TRAINING
        if is_training and loops.differentiates_inputs(inputs):
            reason = loops.DERIVATIVES
        elif self._rows.note(inputs.tensors[0], is_training=is_training):
            reason = loops.COMPARED
        else:
            return
        # Checkpointing must repeat an earlier pass as it was done.
        if has_trained and (self._has_checkpoints or not is_training):
            self._due_reason = reason
        else:
            self.stand_aside(reason, for_good=True)

    def _after_gradients(self, update: Update) -> None:
        assert self._guard is not None
        self._rows.end_update()
        if self._due_reason is not None:
            self.stand_aside(self._due_reason, for_good=True)
        elif fault := self._guard.end_update():
            self._go_back(fault)

    def review(self, profile: Profile) -> None:
        """Measures the rounding again, on the first batch and the present weights."""
        if self._guard is None:
            return
        named = profile.model.get_submodule
        edges = {named(name): edge for name, edge in self.choice.edges.items()}
        regions = Regions(frozenset(map(named, self.choice.places)), edges)
        with torch.no_grad():
            found = measure_rounding(profile, regions, self.dtype)
        if found is not None and found.fault:
            self._go_back(found.fault)
        elif found is not None:
            self._guard.distances = found.distances

    def _go_back(self, fault: str) -> None:
        reason = f"back to float32 at update {self.context.updates + 1}: {fault}"
        self.stand_aside(reason, for_good=True)

    def may_have_caused(self, error: Exception) -> bool:
        words = ("float16", "half", "dtype", "autocast")
        return super().may_have_caused(error) or any(word in str(error).lower() for word in words)

    def take_blame(self, reason: str) -> None:
        """Single layers, which let no 16-bit value out, may work where larger regions do not."""
        if self.is_automatic and self.choice.value == REGIONS:
            self._ladder = [PRODUCTS]
            self.stand_aside(reason)
            self.on_change(itself=True)
        else:
            super().take_blame(reason)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if not (state and self.applied):
            return state
        guard = self._guard if self.is_on else None
        own = guard and {"distances": dict(guard.distances), "usual_loss": guard.usual_loss}
        return {**state, "guard": own or self._resumed_guard}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        guard = state.get("guard")
        numbers = [guard["usual_loss"], *guard["distances"].values()] if guard else []
        if not all(isinstance(number, float) for number in numbers):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._resumed_guard = dict(state.get("guard", {}))


def _pays(profile: Profile, lowered: Collection[Op]) -> bool:
    fixed, per_weight = _BREAK_EVEN.get(profile.device.type, _BREAK_EVEN["other"])
    products = [profile.products[op] for op in lowered]
    cost = sum(fixed + per_weight * (p.weight.size if p.weight else 0) for p in products)
    return sum(product.multiplications for product in products) > cost


def _choice_of(profile: Profile, value: str, regions: Regions, lowered: Collection[Op]) -> Choice:
    work = {op: product.multiplications for op, product in profile.products.items()}
    share = sum(work[op] for op in lowered) / max(1, sum(work.values()))
    places = profile.names_of(regions.modules)
    edges = {
        n: regions.edges[profile.model.get_submodule(n)] for n in profile.names_of(regions.edges)
    }
    count = f"{len(places)} {'layer' if value == PRODUCTS else 'region'}{'s' * (len(places) > 1)}"
    return Choice(value, f"{share:.0%} of the products' arithmetic, in {count}", places, edges)
