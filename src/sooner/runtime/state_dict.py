"""Carries the state of all methods inside `optimizer.state_dict()`.

Format 2, under the key "sooner" of the first parameter group:

    {"version": 2, "state": ({"updates": int, "trains_in_eval": bool, "methods": {name: {...}}},)}

Beside "updates" there may be "batches_per_update", for a length in epochs,
"seconds", the time spent of a budget in seconds, and "pretrained",
a pair of the verdict on the first weights and its reason.

A transform's entry is its choice. In format 1 that had no places, which are then found anew.

Distributed Checkpoint drops extra top-level keys but keeps those of a group. It would also drop
whatever a fresh run lacks, such as a half-filled window, were the tuple not opaque to it.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from sooner.errors import warn
from sooner.runtime.method import Stage
from sooner.runtime.overflows import Overflows
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.run_state import RunState

KEY = "sooner"
VERSION = 2
# Methods of these stages count updates, and start over if a checkpoint lacks their state.
_COUNTING = (
    Stage.AVERAGING,
    Stage.INPUTS,
    Stage.OVERFLOW,
    Stage.FREEZING,
    Stage.ACCUMULATION,
    Stage.SCHEDULE,
)


class StateCarrier:
    def __init__(
        self,
        run_state: RunState,
        pipeline: Pipeline,
        optimizer: Optimizer,
        restart: Callable[[], None],
    ) -> None:
        self._run_state, self._pipeline, self._restart = run_state, pipeline, restart
        self._incoming: dict[str, Any] | None = None
        cleanup = run_state.cleanup
        cleanup.enter_context(optimizer.register_state_dict_post_hook(self._add))
        cleanup.enter_context(optimizer.register_load_state_dict_pre_hook(self._take_out))
        cleanup.enter_context(optimizer.register_load_state_dict_post_hook(self._load))
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            load = functools.partial(self._load_without_hooks, optimizer, optimizer.load_state_dict)
            vars(optimizer)["load_state_dict"] = load
            cleanup.callback(vars(optimizer).pop, "load_state_dict", None)
        # A checkpoint that was loaded before `boost` left its entry in the live group.
        group = optimizer.param_groups[0]
        if KEY in group:
            self._incoming = self._checked(group[KEY])
            run_state.rollback.callback(group.__setitem__, KEY, group.pop(KEY))
            self._load(optimizer)

    def _load_without_hooks(
        self, optimizer: Optimizer, load: Callable[..., Any], state_dict: Any, *args: Any, **kw: Any
    ) -> Any:
        """An optimizer's own way to load may run none, as that of bitsandbytes does."""
        result = load(state_dict, *args, **kw)
        if (entry := optimizer.param_groups[0].pop(KEY, None)) is not None:
            self._incoming = self._checked(entry)
            self._load(optimizer)
        return result

    def _add(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        run_state, budget = self._run_state, self._run_state.keeper.budget
        state = {
            "updates": budget.updates - run_state.overflows.count,
            "seconds": budget.seconds,
            "pretrained": run_state.pretrained,
            "trains_in_eval": run_state.trains_in_eval,
            "methods": {method.name: method.state_dict() for method in self._pipeline.techniques},
        }
        if (epochs := run_state.keeper.epochs) is not None:
            state["batches_per_update"] = epochs.batches_per_update
        state_dict["param_groups"][0][KEY] = {"version": VERSION, "state": (state,)}

    def _take_out(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._incoming = None
        first, *others = state_dict["param_groups"]
        if KEY not in first:
            if names := [m.name for m in self._pipeline.techniques if m.stage in _COUNTING]:
                warn(
                    f"the checkpoint holds no state of {', '.join(names)}, so it restores the "
                    "optimizer alone. That is expected if a run without sooner saved it."
                )
            return state_dict
        self._incoming = self._checked(first[KEY])
        first = {name: value for name, value in first.items() if name != KEY}
        return {**state_dict, "param_groups": [first, *others]}

    def _checked(self, entry: Any) -> dict[str, Any]:
        version = entry.get("version") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"This optimizer state has sooner's format version {version}, newer than the "
                f"version {VERSION} that this release reads. Upgrade sooner to load it."
            )
        try:
            (state,) = entry["state"]
            is_known = version in (1, VERSION)
            if not is_known or not {"updates", "trains_in_eval", "methods"} <= state.keys():
                raise KeyError("state" if is_known else "version")
            for method in self._pipeline.techniques:
                if method.name in state["methods"]:
                    method.check_state(state["methods"][method.name])
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The {KEY!r} entry of this optimizer state is damaged ({error!r}). Load another "
                "checkpoint, or delete the entry from the first parameter group to go without it."
            ) from None
        if absent := state["methods"].keys() - {
            method.name for method in self._pipeline.techniques
        }:
            warn(
                f"the checkpoint holds state of {', '.join(sorted(absent))}, which this run does "
                "not use. To resume exactly, call boost with the same level and config."
            )
        return dict(state)

    def _load(self, optimizer: Optimizer) -> None:
        state, self._incoming = self._incoming, None
        if state is None:
            return
        run_state = self._run_state
        run_state.keeper.restart(state["updates"], state.get("seconds", 0.0))
        run_state.overflows = Overflows()
        run_state.keeper.fit_to_epochs(state.get("batches_per_update", 1))
        run_state.pretrained = state.get("pretrained") or run_state.pretrained
        run_state.trains_in_eval = state["trains_in_eval"]
        self._restart()
        for method in self._pipeline.techniques:
            if method.name in state["methods"]:
                method.load_state_dict(state["methods"][method.name])
