"""The handle that `boost` returns."""

import html
import json
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sooner.autotune.tunable import Tunable
from sooner.errors import ConfigError, warn
from sooner.levels import share_of_usual_steps
from sooner.methods import Averaging
from sooner.runtime.core import Runtime
from sooner.runtime.method import STATUS

_REPORT_WIDTH = 100


class Run:
    """A boosted model and optimizer. Get one from `sooner.boost`."""

    def __init__(self, engine: Runtime, level: str, left_out: Mapping[str, str]) -> None:
        self._engine, self._level, self._left_out = engine, level, {**left_out, **engine.left_out}
        self._removed = False

    @property
    def applied(self) -> list[str]:
        """The names of the methods at work. Probed ones join at the first training pass."""
        return [] if self._removed else [m.name for m in self._engine.methods if m.applied]

    @property
    def updates(self) -> int:
        """How many times the weights have changed, counting from before a resume."""
        return self._engine.updates

    @property
    def updated(self) -> bool:
        """Whether the last `optimizer.step()` changed the weights.

        False inside an accumulation window and after an overflow. The next training pass clears it.
        """
        return self._engine.updated

    @property
    def finished(self) -> bool:
        """Whether `total_steps` or `total_seconds` is used up. All DDP workers get one answer."""
        self._engine.budget.require("run.finished")
        return self._engine.budget.progress >= 1

    def averaged(self, batches: Iterable[Any] | None = None) -> nn.Module:
        """A plain copy of the model with the averaged weights, in evaluation mode.

        Its BatchNorm statistics are computed anew from `batches`, such as a training loader, or
        else from the last few training batches.
        """
        for method in self._engine.methods:
            if isinstance(method, Averaging):
                return method.averaged_model(batches)
        raise ConfigError('This run keeps no average. Pass boost config={"averaging": {}}.')

    def flush(self) -> bool:
        """Update from a partial accumulation window, averaged over the calls that it has.

        Returns whether there was one.
        """
        return not self._removed and self._engine.steps.flush()

    def attach(self, ddp: DistributedDataParallel) -> None:
        """Hand over the DDP wrapper that was built after `boost`.

        Every worker must call it: they compare their configs here. Without it, the wrapper is
        found when it first calls the model.
        """
        if not isinstance(ddp, DistributedDataParallel):
            raise TypeError(f"attach takes a DistributedDataParallel, got {type(ddp).__name__}.")
        if not any(module is self._engine.model for module in ddp.modules()):
            raise ValueError("This wrapper holds another model. Wrap the one that was boosted.")
        self._engine.workers.meet(ddp)
        self._engine.workers.attached = ddp
        self._engine.exchange.take_charge()

    def remove(self) -> None:
        """Give back the plain model and optimizer. Surgery stays."""
        if not self._removed and any(m.has_partial_update() for m in self._engine.methods):
            warn("remove() discards a partial accumulation window. Call flush() first to keep it.")
        self._removed = True
        self._engine.cleanup.close()

    def as_dict(self) -> dict[str, Any]:
        """The report as plain values, for TensorBoard and the like."""
        engine = self._engine
        rows = [(m.name, STATUS[m.applied], m.detail) for m in engine.methods]
        rows += [(name, "skipped", reason) for name, reason in self._left_out.items()]
        methods = {name: {"status": status, "detail": detail} for name, status, detail in rows}
        return {
            "level": self._level,
            "updates": engine.updates,
            "methods": methods,
            "advice": self._advice(),
        }

    def report(self) -> str:
        """What was applied, what was skipped and why, and what each probe measured."""
        engine, removed = self._engine, ", removed" if self._removed else ""
        lines = [f"sooner, level {self._level!r}: {engine.updates} updates{removed}"]
        lines += method_lines(self)
        for sentence in self._advice():
            lines += textwrap.wrap(sentence, _REPORT_WIDTH)
        probed = [m for m in engine.methods if isinstance(m, Tunable) and m.applied is not None]
        if probed:
            pins = json.dumps({method.name: {"use": method.choice} for method in probed})
            lines += ["To repeat these choices without a probe, save this as the config:", pins]
        return "\n".join(lines)

    def _advice(self) -> list[str]:
        engine, advice = self._engine, []
        if self._level == "fast" and engine.origin.verdict is not None:
            is_pretrained, reason = engine.origin.verdict
            share = share_of_usual_steps([m.name for m in engine.methods if m.applied])
            advice += [
                f"The weights count as {'pretrained' if is_pretrained else 'fresh'}: {reason}.",
                f"For your usual quality, try {share:.0%} of your usual steps, with the schedule "
                "fitted to them.",
            ]
        if engine.exchange.obstacle:
            advice.append(
                f"DDP sends all gradients on every pass, since {engine.exchange.obstacle}."
            )
        if states := [state for method in engine.methods if (state := method.unfinished())]:
            advice.append(
                f"The run is at {engine.budget.progress:.0%} of its budget. If it stops here, it "
                f"ends {' and '.join(states)}, which costs quality: pass boost its real length."
            )
        return advice

    def _repr_html_(self) -> str:
        """For notebooks."""
        return f'<pre style="white-space: pre-wrap">{html.escape(self.report())}</pre>'

    def __repr__(self) -> str:
        return f"Run(level={self._level!r}, applied={self.applied}, updates={self.updates})"


def method_lines(run: Run, but: str = "") -> list[str]:
    methods, lines = run.as_dict()["methods"], []
    methods.pop(but, None)
    name_width = max(map(len, methods), default=0)
    for name, entry in sorted(methods.items(), key=lambda item: item[1]["status"]):
        start = f"  {entry['status']}  {name:{name_width}}  "
        lines += textwrap.wrap(
            entry["detail"], _REPORT_WIDTH, initial_indent=start, subsequent_indent=" " * len(start)
        )
    return lines or ["  This level and config turn on no method."]
