"""MindSpore's `OptTFTWrapper`: all ranks agree before each update, in an ordinary loop."""

import os
import re
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import astuple
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sooner.distributed.collectives import gathered
from sooner.errors import ConfigError, summarize, warn, whole_number, writable_folder
from sooner.ft.checkpoints.folder import Checkpoints, Layout, refuse_to_start_over
from sooner.ft.checkpoints.packing import broadcast_state
from sooner.ft.cluster import Cluster, Unrecoverable
from sooner.ft.journal import Journal
from sooner.ft.loop.replica import Replica
from sooner.ft.loop.votes import Standing, trusted
from sooner.optim.optimizers import OptimizerWrapper, require_optimizer

_VARIABLE = "MS_ENABLE_TFT"


def _switches_in_environment() -> dict[str, bool]:
    text = os.environ.get(_VARIABLE, "")
    entries = [entry for entry in text.strip(" '\"{}").split(",") if entry.strip()]
    matches = [re.fullmatch(r"\W*([A-Za-z]+)\W*:\W*([01])\W*", entry) for entry in entries]
    if not all(matches):
        raise ConfigError(f"{_VARIABLE} is {text!r}. Write it as '{{TTP:1,UCE:1}}'.")
    return {match[1].upper(): match[2] == "1" for match in matches if match}


class OptTFTWrapper(OptimizerWrapper):
    """An optimizer whose ranks report their status to each other before every update.

    With `ttp`, and a `model` and a `dir`, it saves a last-moment checkpoint when a peer fails, the
    script raises, or SIGTERM comes; `resume` loads it. With `uce` it compares checksums, and
    repairs a corrupted rank from the others. `arf`, which replaces a worker, needs `sooner.ft.Job`.
    Switches that are not given are read from MS_ENABLE_TFT.
    """

    def __init__(
        self,
        opt: Optimizer,
        *,
        ttp: bool | None = None,
        uce: bool | None = None,
        arf: bool | None = None,
        model: nn.Module | None = None,
        dir: str | os.PathLike[str] | None = None,
        state: dict[str, Any] | None = None,
        keep: int = 2,
    ) -> None:
        require_optimizer(opt)
        given = {"TTP": ttp, "UCE": uce, "ARF": arf}
        switches = _switches_in_environment() | {k: v for k, v in given.items() if v is not None}
        self.ttp, self.uce, self.arf = (bool(switches.pop(name, False)) for name in given)
        if not (self.ttp or self.uce or self.arf):
            raise ConfigError(
                f"OptTFTWrapper is off. Set {_VARIABLE}='{{TTP:1,UCE:1}}', or pass ttp=True."
            )
        if (model is None) != (dir is None):
            raise ConfigError("A last-moment checkpoint needs both model and dir. Pass both.")
        if others := [name for name, is_on in switches.items() if is_on]:
            warn(f"{_VARIABLE}'s {', '.join(others)} are for Ascend hardware, and do nothing.")
        if self.arf:
            warn("an ordinary loop cannot replay a step, so ARF acts as TTP. Use sooner.ft.Job.")
        super().__init__(opt)
        model = model.module if isinstance(model, DistributedDataParallel) else model
        # The updates so far, and what each rank reported before the last one.
        self.steps = 0
        self.status: list[dict[str, Any]] = []
        self._replica, self._cluster = Replica(model, self, state or {}), Cluster()
        self._folder, self._keep = (
            None if dir is None else writable_folder("dir", dir),
            whole_number("keep", keep, 1),
        )
        self._journal = Journal(self._folder, self._cluster.rank)
        self._checksum_after_update: int | None = None
        self._is_updating, self._undo = False, ExitStack()
        if self._folder and (self.ttp or self.arf):
            self._undo.enter_context(self._cluster.stop.listening([signal.SIGTERM]))
            self._watch_exceptions()

    def _watch_exceptions(self) -> None:
        """A dead peer mostly shows as an error of DDP's backward pass, outside `step`."""
        earlier, this = sys.excepthook, weakref.ref(self)

        def save_first(kind: Any, error: BaseException, trace: Any) -> None:
            if (wrapper := this()) is not None:
                with suppress(OSError):
                    wrapper.save_last_moment(summarize(error))
            earlier(kind, error, trace)

        sys.excepthook = save_first
        self._undo.callback(setattr, sys, "excepthook", earlier)

    def close(self) -> None:
        """Gives SIGTERM and uncaught exceptions their earlier handlers back."""
        self._undo.close()

    def _checkpoints(self) -> Checkpoints | None:
        layout = Layout(
            Cluster().size if not self.status else len(self.status), self._replica.signature
        )
        return (
            Checkpoints(self._folder, layout, self._keep, self._journal.log)
            if self._folder
            else None
        )

    def save_last_moment(self, cause: str = "asked for") -> None:
        """Saves the state after the last whole update, without any collective."""
        checkpoints = self._checkpoints()
        is_suspect = self._checksum_after_update not in (None, self._replica.checksum())
        if checkpoints and self.steps and not (self._is_updating or is_suspect):
            self._journal.log("stopped", step=self.steps, cause=cause)
            checkpoints.save(self.steps, self._state, "last-moment")

    def _state(self) -> dict[str, Any]:
        return {**self._replica.state(), "step": self.steps}

    def resume(self) -> int:
        """Loads the newest good checkpoint, if any, and returns the number of its updates."""
        if (checkpoints := self._checkpoints()) is None:
            raise ConfigError("resume needs the checkpoints. Pass OptTFTWrapper model and dir.")
        states = (
            checkpoints.read(step, self._replica.counterparts)
            for step in reversed(checkpoints.steps())
        )
        if (state := next(filter(None, states), None)) is not None:
            self._replica.load(state)
            self.steps = state["step"]
            checkpoints.note_loaded(self.steps)
        else:
            refuse_to_start_over(checkpoints.damaged | checkpoints.incomplete)
        return self.steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            return self._update(None) if self._agree() else None
        with torch.enable_grad():
            loss = closure()
        evaluations = iter([lambda: loss])
        return self._update(lambda: next(evaluations, closure)()) if self._agree() else loss

    def _update(self, closure: Callable[[], Any] | None) -> Any:
        self._is_updating = True
        result = self.optimizer.step(closure)
        self._is_updating, self.steps = False, self.steps + 1
        self._checksum_after_update = self._replica.checksum() if self.uce else None
        return result

    def _agree(self) -> bool:
        """Whether the update may go ahead."""
        cluster = Cluster()  # anew, since the process group may be younger than this wrapper
        collectives, checksum = cluster.collectives(), self._replica.checksum() if self.uce else 0
        is_unchanged = self._checksum_after_update in (None, checksum)
        own = Standing(cluster.rank, 0, self.steps, checksum, is_unchanged)
        try:
            reports = gathered(collectives, (astuple(own), bool(self._cluster.stop.number)))
        except RuntimeError as error:
            self.save_last_moment(summarize(error))
            raise
        standings = [Standing(*fields) for fields, _ in reports]
        self.status = [
            {**vars(s), "stops": stops} for s, (_, stops) in zip(standings, reports, strict=True)
        ]
        if len({standing.step for standing in standings}) > 1:
            raise Unrecoverable(
                f"The ranks are at different updates: {[s.step for s in standings]}. Call step() "
                "and resume() on every rank alike."
            )
        is_sound = len({standing.checksum for standing in standings}) == 1
        if not is_sound:
            self._repair(standings)
        if any(stops for _, stops in reports):
            self.save_last_moment("SIGTERM")
            raise SystemExit(128 + signal.SIGTERM)
        return is_sound

    def _repair(self, standings: list[Standing]) -> None:
        sound, collectives = (
            [standing.rank for standing in trusted(standings)],
            Cluster().collectives(),
        )
        if not sound or collectives is None:
            self._is_updating = True  # so that nothing is saved
            raise Unrecoverable(
                "The ranks' weights or optimizer states differ, and none has a majority."
            )
        state = self._replica.state() if collectives.rank == sound[0] else None
        if state := broadcast_state(
            collectives, sound[0], state, keeps=collectives.rank not in sound
        ):
            self._replica.load(state)
        self._checksum_after_update = self._replica.checksum()
        ranks = [standing.rank for standing in standings if standing.rank not in sound]
        self._journal.log_once("repair", step=self.steps, ranks=ranks)
        warn(f"ranks {ranks} were corrupted and are repaired. This batch's gradient is dropped.")
