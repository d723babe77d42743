"""What a loop may rearrange as it goes: parameter groups, frozen layers and the `state` objects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from sooner.errors import ConfigError
from sooner.ft.checkpoints.packing import copied
from sooner.optim.optimizers import parameters_of
from sooner.profile.randomness import is_generator

# Torch's other schedulers are nothing but their state. These hold functions or other schedulers.
_NEED_A_CONSTRUCTOR = (
    "LambdaLR",
    "MultiplicativeLR",
    "CyclicLR",
    "SequentialLR",
    "ChainedScheduler",
)


# The kind of an object that is still the one that the `Job` was given.
_FIRST = ""


@dataclass
class Snapshot:
    # Plain values, so that it can be sent: "groups" with the names of their parameters, the
    # "frozen" parameters, and each object's class among the "kinds".
    outline: dict[str, Any]
    # Each group's learning rate and the like, and the states of the objects.
    settings: list[dict[str, Any]] = field(default_factory=list)
    states: dict[str, Any] = field(default_factory=dict)
    # The objects themselves, in the process that took it.
    instances: dict[str, Any] = field(default_factory=dict)


class Setup:
    def __init__(self, model: nn.Module | None, optimizer: Optimizer, state: Any) -> None:
        """`state` is the user's own dict, so that what they put there later is seen."""
        self._model, self._optimizer, self.state = model, optimizer, state
        self._first_held = parameters_of(optimizer)
        self._first = self.objects
        # The class and the attributes that a first object had before it became another scheduler.
        self._recast: dict[str, tuple[type, dict[str, Any]]] = {}
        # The class and the state of each saved object that the script has not built yet.
        self.awaited: dict[str, tuple[str, Any]] = {}
        self._parameters: dict[str, Tensor] = {}
        self._names: dict[Tensor, str] = {}
        self._find_parameters()

    @property
    def objects(self) -> dict[str, Any]:
        return {name: item for name, item in self.state.items() if not is_generator(item)}

    def _find_parameters(self) -> None:
        named = self._model.named_parameters() if self._model is not None else ()
        self._names = {p: f"#{index}" for index, p in enumerate(self._first_held)}
        self._names |= {p: name for name, p in named}
        self._parameters = {name: p for p, name in self._names.items()}

    def parameters(self) -> list[Tensor]:
        return list(self._names)

    def named(self, names: Iterable[str]) -> list[Tensor]:
        try:
            return [self._parameters[name] for name in names]
        except KeyError as missing:
            raise ConfigError(
                f"The job's optimizer has gained the parameter {missing}, which this model lacks. "
                "Make it part of the model before you build the Job."
            ) from None

    def _kind(self, name: str) -> str:
        item = self.state[name]
        if item is self._first.get(name) and name not in self._recast:
            return _FIRST
        is_torchs = type(item).__module__ == lr_scheduler.__name__
        return f"{'torch.' * is_torchs}{type(item).__name__}"

    def outline(self) -> dict[str, Any]:
        groups = [group["params"] for group in self._optimizer.param_groups]
        if any(p not in self._names for parameters in groups for p in parameters):
            self._find_parameters()
        kinds = {name: self._kind(name) for name in self.objects}
        return {
            "groups": [[self._names.get(p, "?") for p in parameters] for parameters in groups],
            "frozen": [name for p, name in self._names.items() if not p.requires_grad],
            "kinds": kinds | {name: kind for name, (kind, _) in self.awaited.items()},
        }

    def states(self, *, schedulers_only: bool = False) -> dict[str, Any]:
        own = {
            name: item.state_dict()
            for name, item in self.objects.items()
            if isinstance(item, LRScheduler) or not schedulers_only
        }
        return own | {name: state for name, (_, state) in self.awaited.items()}

    def snapshot(self, *, schedulers_only: bool = False) -> Snapshot:
        groups = self._optimizer.param_groups
        settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        states = self.states(schedulers_only=schedulers_only)
        return Snapshot(self.outline(), copied(settings), copied(states), self.objects)

    def restore(self, snapshot: Snapshot) -> None:
        self.arrange(snapshot.outline)
        for group, settings in zip(self._optimizer.param_groups, snapshot.settings, strict=True):
            for key, value in settings.items():
                # A captured or compiled step reads a tensor in its place.
                is_in_place = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                group[key] = group[key].copy_(value) if is_in_place else value
        for name, item in snapshot.instances.items():
            if self.state.get(name) is not item:
                self.state[name] = item
        self.load_objects(snapshot.outline["kinds"], copied(snapshot.states))

    def arrange(self, outline: Mapping[str, Any]) -> None:
        """Makes the groups and the frozen parameters those of `outline`."""
        if (present := self.outline()) == outline:
            return
        self._find_parameters()
        wanted, groups = outline["groups"], self._optimizer.param_groups
        for name in set(outline["frozen"]) ^ set(present["frozen"]):
            if name in self._parameters:
                self._parameters[name].requires_grad_(name not in outline["frozen"])
        for index, names in enumerate(wanted):
            if present["groups"][index : index + 1] == [names]:
                continue
            parameters = self.named(names)
            if index < len(groups):
                groups[index]["params"] = parameters
            else:
                is_named = "param_names" in groups[0]
                pairs = list(zip(names, parameters, strict=True))
                self._optimizer.add_param_group({"params": pairs if is_named else parameters})
        del groups[len(wanted) :]

    def load_objects(self, kinds: Mapping[str, str], states: Mapping[str, Any]) -> None:
        self.awaited = {}
        for name in self.objects.keys() - kinds.keys():
            del self.state[name]
        for name, state in states.items():
            if self._has_or_builds(name, kinds[name]):
                self.state[name].load_state_dict(state)
            else:
                self.awaited[name] = (kinds[name], state)

    def _has_or_builds(self, name: str, kind: str) -> bool:
        item, class_name = self.state.get(name), kind.removeprefix("torch.")
        if item is not None and self._kind(name) == kind:
            return True
        if kind == _FIRST:
            item = self.state[name] = self._first[name]
            if name in self._recast:
                item.__class__, item.__dict__ = self._recast.pop(name)
            return True
        built: Any = getattr(lr_scheduler, class_name, None) if class_name != kind else None
        is_scheduler = isinstance(built, type) and issubclass(built, LRScheduler)
        if not is_scheduler or class_name in _NEED_A_CONSTRUCTOR:
            return False
        if not isinstance(item, LRScheduler):
            item = self.state[name] = object.__new__(built)
        if item is self._first.get(name):
            self._recast.setdefault(name, (type(item), vars(item)))
        # In place, since the loop holds the scheduler in a variable of its own too.
        item.__class__ = built
        item.__dict__ = {"optimizer": self._optimizer}
        return True

    def require_all_objects(self) -> None:
        for name, (kind, _) in self.awaited.items():
            raise ConfigError(
                f"By this step, state[{name!r}] was a {kind.removeprefix('torch.')}, which the job "
                f"cannot build. Build it after the Job, when job.step says that it is due, and put "
                f"it in job.state[{name!r}]. It then gets its saved state."
            )
