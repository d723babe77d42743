"""The handle that `boost` returns."""

import html
import json
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sooner.errors import ConfigError
from sooner.figures import Figures
from sooner.methods import Averaging, Loader
from sooner.methods.fewer_steps.advice import advice_on_steps
from sooner.methods.fewer_steps.prospect import Prospect
from sooner.runtime.core import Runtime
from sooner.runtime.method import EndsWithRun
from sooner.runtime.technique import STATUS
from sooner.summary import figures_of, loader_of, summarize_run
from sooner.transforms.base import Transform

_REPORT_WIDTH = 100


class Run:
    """A boosted model and optimizer. Get one from `sooner.boost`."""

    def __init__(self, engine: Runtime, level: str, left_out: Mapping[str, str]) -> None:
        self._runtime, self._level = engine, level
        self._left_out = {**left_out, **engine.pipeline.left_out}
        self._prospect = Prospect()
        if level == "safe" and engine.tuner is not None and not changing_methods(self):
            engine.tuner.on_first_backward.append(self._prospect.look)

    @property
    def applied(self) -> list[str]:
        """The names of the methods at work. Transforms are chosen as the first update ends."""
        return (
            [] if self._runtime.is_removed else [m.name for m in self._runtime.methods if m.applied]
        )

    @property
    def updates(self) -> int:
        """How many times the weights have changed, counting from before a resume."""
        return self._runtime.budget.updates - self._runtime.run_state.overflows.count

    @property
    def updated(self) -> bool:
        """Whether the last `optimizer.step()` changed the weights.

        False inside an accumulation window and after an overflow. The next training pass clears it.
        """
        run_state = self._runtime.run_state
        return run_state.updated and not run_state.overflows.last

    @property
    def finished(self) -> bool:
        """Whether `total_steps` or `total_seconds` is used up. All DDP workers get one answer."""
        self._runtime.budget.require("run.finished")
        return self._runtime.budget.progress >= 1

    def averaged(self, batches: Iterable[Any] | None = None) -> nn.Module:
        """A plain copy of the model with the averaged weights, in evaluation mode.

        Its BatchNorm statistics are computed anew from `batches`, such as a training loader, or
        else from the last few training batches.
        """
        for method in self._runtime.methods:
            if isinstance(method, Averaging):
                return method.averaged_model(batches)
        raise ConfigError('This run keeps no average. Pass boost config={"averaging": {}}.')

    def flush(self) -> bool:
        """Update from a partial accumulation window, averaged over the calls that it has.

        Returns whether there was one.
        """
        return not self._runtime.is_removed and self._runtime.flush()

    def attach(self, ddp: DistributedDataParallel) -> None:
        """Hand over the DDP wrapper that was built after `boost`.

        Every rank must call it: they compare their configs here. Without it, the wrapper is
        found when it first calls the model.
        """
        if not isinstance(ddp, DistributedDataParallel):
            raise TypeError(f"attach takes a DistributedDataParallel, got {type(ddp).__name__}.")
        if not any(module is self._runtime.run_state.model for module in ddp.modules()):
            raise ValueError("This wrapper holds another model. Wrap the one that was boosted.")
        self._runtime.meet(ddp)
        self._runtime.ranks.attached = ddp
        self._runtime.reducer.take_charge()

    def remove(self) -> None:
        """Give back the plain model and optimizer. Surgery stays."""
        self._runtime.remove()

    def as_dict(self) -> dict[str, Any]:
        """The report as plain values, for TensorBoard and the like."""
        runtime = self._runtime
        rows = [(m.name, STATUS[m.applied], m.detail) for m in runtime.methods]
        rows += [(name, "skipped", reason) for name, reason in self._left_out.items()]
        methods = {name: {"status": status, "detail": detail} for name, status, detail in rows}
        return {
            "level": self._level,
            "updates": self.updates,
            "methods": methods,
            "advice": self._advice(),
        }

    def summary(self) -> str:
        """Three lines: what was gained, where the time goes now, and what to try next."""
        return summarize_run(self._runtime, self._level, self._prospect)

    def report(self) -> str:
        """The summary, then what was applied, what was skipped and why, and what was measured."""
        return "\n".join([self.summary(), *self._report_lines()])

    def _report_lines(self) -> list[str]:
        runtime, removed = self._runtime, ", removed" if self._runtime.is_removed else ""
        lines = [f"sooner, level {self._level!r}: {self.updates} updates{removed}"]
        lines += method_lines(self)
        for sentence in self._advice():
            lines += textwrap.wrap(sentence, _REPORT_WIDTH)
        tuned = [m for m in runtime.methods if isinstance(m, Transform) and m.applied is not None]
        if tuned:
            chosen = {method.name: {"use": method.pin} for method in tuned}
            if (loader := loader_of(runtime)) is not None and loader.feed is not None:
                chosen[loader.name] = loader.pin
            pins = json.dumps(chosen)
            lines += ["To repeat these choices without autotuning, save this as the config:", pins]
        return lines

    def _advice(self) -> list[str]:
        runtime, advice = self._runtime, []
        if self._level == "fast" and runtime.run_state.pretrained is not None:
            is_pretrained, reason = runtime.run_state.pretrained
            advice.append(
                f"The weights count as {'pretrained' if is_pretrained else 'fresh'}: {reason}."
            )
        if self._level == "fast":
            advice += advice_on_steps(runtime.pipeline.methods)
        if runtime.reducer.skip_reason:
            advice.append(
                f"DDP sends all gradients on every pass, since {runtime.reducer.skip_reason}."
            )
        ending = runtime.pipeline.methods_that(EndsWithRun)
        if states := [state for method in ending if (state := method.unfinished())]:
            advice.append(
                f"The run is at {runtime.budget.progress:.0%} of its budget. If it stops here, it "
                f"ends {' and '.join(states)}, which costs quality: pass boost its real length."
            )
        return advice

    def _repr_html_(self) -> str:
        """For notebooks."""
        return f'<pre style="white-space: pre-wrap">{html.escape(self.report())}</pre>'

    def __repr__(self) -> str:
        return f"Run(level={self._level!r}, applied={self.applied}, updates={self.updates})"


def runtime_behind(run: Run) -> Runtime:
    return run._runtime


def report_lines(run: Run) -> list[str]:
    """Without the summary."""
    return run._report_lines()


def figures_behind(run: Run) -> Figures | None:
    return figures_of(run._runtime, run._prospect)


def changing_methods(run: Run) -> list[str]:
    """Those at work that change more than speed."""
    methods = runtime_behind(run).methods
    return [m.name for m in methods if m.applied and not isinstance(m, Transform | Loader)]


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
