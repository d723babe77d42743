"""One call of the model with techniques at work, and its repetition if one of them breaks it."""

from collections.abc import Callable, Sequence
from typing import Any

from sooner.errors import summarize
from sooner.profile.sandbox import Inputs
from sooner.runtime.events import Call, EntryPoint
from sooner.runtime.interception import Around
from sooner.runtime.method import MayBreakPass, Method
from sooner.runtime.wrappers import Kind, Wrappers


def _nothing(call: Call) -> None:
    pass


class OnePass:
    """After an error, suspects are left out one by one. With none left, it is the user's own.

    A repetition takes nothing back: what the failed attempt has changed stays changed.
    """

    def __init__(
        self,
        wrappers: Wrappers,
        entry: EntryPoint,
        inputs: Inputs,
        kind: Kind,
        suspects: Sequence[MayBreakPass] = (),
        methods: Sequence[Method] = (),
        *,
        opening: Callable[[Call], None] = _nothing,
        closing: Callable[[Call], None] = _nothing,
        recorder: Around | None = None,
        recomputing: bool = False,
    ) -> None:
        self._wrappers, self._entry, self._inputs, self._kind = wrappers, entry, inputs, kind
        self._suspects, self._methods = suspects, methods
        self._opening, self._closing = opening, closing
        self._recorder, self._recomputing = recorder, recomputing
        self._left_out = wrappers.left_out
        self._blamed: tuple[MayBreakPass, str] | None = None
        self._open()

    def _open(self) -> None:
        wrappers, entry, inputs = self._wrappers, self._entry, self._inputs
        function = wrappers.around_entry(entry.owner, entry.function, self._kind)
        call = self.call = Call(function, inputs.args, inputs.kwargs, recomputing=self._recomputing)
        self._methods = [method for method in self._methods if method.name not in wrappers.left_out]
        try:
            wrappers.enter(call.scope, self._kind)
            self._opening(call)
            for method in self._methods:
                method.before_forward(call)
        except BaseException:
            call.scope.close()
            raise
        wrappers.is_temporary = call.is_temporary
        if self._recorder is not None:
            call.args, call.kwargs = (call.function, call.args, call.kwargs), {}
            call.function, self._recorder = self._recorder, None

    def retry(self, error: Exception) -> bool:
        wrappers = self._wrappers
        at_work = wrappers.owners(self._kind) | {method.name for method in self._methods}
        suspects = [s for s in self._suspects if s.name in at_work and s.may_have_caused(error)]
        if not suspects:
            wrappers.leave_out(self._left_out)
            return False
        self.call.scope.close()
        self._blamed = (suspects[-1], f"it made a pass fail ({summarize(error)})")
        # Until the update, so that checkpointing repeats the pass as it was done.
        wrappers.leave_out({*wrappers.left_out, suspects[-1].name})
        self._open()
        return True

    def finish(self) -> Any:
        call = self.call
        for method in reversed(self._methods):
            method.after_forward(call)
        call.scope.close()
        if self._blamed is not None:
            suspect, reason = self._blamed
            suspect.take_blame(reason)
        self._closing(call)
        return call.output
