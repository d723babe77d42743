"""One call of the model with the methods at work, and its repetition if one of them breaks it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from sooner.errors import summarize
from sooner.profile.sandbox import Inputs
from sooner.profile.snapshot import Snapshot
from sooner.runtime.events import Call, EntryPoint
from sooner.runtime.method import Method
from sooner.runtime.wrappers import Kind, Wrappers


class PlainPass:
    """One in which no method takes part."""

    def __init__(self, wrappers: Wrappers, entry: EntryPoint, inputs: Inputs) -> None:
        self.call = Call(entry.function, inputs.args, inputs.kwargs)
        wrappers.enter(self.call.scope, Kind.PLAIN)

    def retry(self, error: Exception) -> bool:
        return False

    def finish(self) -> Any:
        return self.call.output


class TrainingPass:
    """After an error, suspects are left out one by one. With none left, it is the user's own."""

    def __init__(
        self,
        model: nn.Module,
        wrappers: Wrappers,
        methods: Sequence[Method],
        entry: EntryPoint,
        inputs: Inputs,
        *,
        opening: Callable[[Call], None] = lambda call: None,
        closing: Callable[[Call], None] = lambda call: None,
        recomputing: bool = False,
        kind: Kind = Kind.TRAINING,
    ) -> None:
        self._wrappers, self._entry, self._inputs = wrappers, entry, inputs
        self._opening, self._closing, self._recomputing = opening, closing, recomputing
        self._methods = [method for method in methods if method.name not in wrappers.left_out]
        self._kind = kind
        self._suspect: tuple[Method, str] | None = None
        self._snapshot: Snapshot | None = None
        if (
            kind == Kind.TRAINING
            and not recomputing
            and any(method.is_unproven for method in methods)
        ):
            self._snapshot = Snapshot(model)
        self._open()

    def _open(self) -> None:
        entry, inputs = self._entry, self._inputs
        call = Call(entry.function, inputs.args, inputs.kwargs, recomputing=self._recomputing)
        self.call = call
        try:
            self._wrappers.enter(call.scope, self._kind)
            call.function = self._wrappers.around_entry(entry.owner, entry.function)
            self._opening(call)
            for method in self._methods:
                method.before_forward(call)
        except BaseException:
            call.scope.close()
            raise

    def retry(self, error: Exception) -> bool:
        if self._recomputing:  # checkpointing ends its repetition with an exception
            return False
        suspects = [method for method in self._methods if method.may_have_caused(error)]
        suspects = suspects or [method for method in self._methods if method.is_unproven]
        if not suspects:
            self._wrappers.left_out = ()
            return False
        self.call.scope.close()
        if self._snapshot is not None:
            self._snapshot.restore()
        suspect = suspects[-1]
        self._methods.remove(suspect)
        self._suspect = (suspect, f"it made a pass fail ({summarize(error)})")
        # Until the update, so that checkpointing repeats the pass as it was done.
        self._wrappers.left_out = (*self._wrappers.left_out, suspect.name)
        self._open()
        return True

    def finish(self) -> Any:
        call = self.call
        for method in reversed(self._methods):
            method.after_forward(call)
        call.scope.close()
        if self._suspect is not None:
            method, reason = self._suspect
            method.step_back(reason)
        self._closing(call)
        return call.output
