"""Leaves out padding, and every other position that no loss depends on."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import in_autocast_block
from sooner.autotune.hardware import free_memory
from sooner.autotune.method import Conditions
from sooner.autotune.observation import Observation, observe
from sooner.errors import summarize, warn
from sooner.profile.pytree import map_tensors
from sooner.profile.trace import Trace, memory_of
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Call, Update
from sooner.transforms.deferred import Ledger, complete, defer, hand_over, unpacked
from sooner.transforms.deferred.survey import LoopsLoss, StandInLoss, difference, work_in
from sooner.transforms.masks import OwnMasks

_LEAST_DEAD = 0.1
# With so much in a sample of the batch, the rest need not be looked at.
_CLEARLY_DEAD = 0.3
# On a CPU, products take most of a step, and compiling leaves them as they are.
_BEYOND_COMPILING = 0.2
# Recording an operator takes about as long as so many multiplications of the forward pass do,
# with their backward pass: on one thread of a CPU, and by estimate on a GPU.
_OVERHEAD = {"cpu": 3e6, "cuda": 1e9}
# Weights are copied for late reads in the first updates, and whenever that costs next to nothing.
_CAUTIOUS_UPDATES, _WORK_PER_COPIED_BYTE = 2, 1000
_SHARE_OF_FREE_MEMORY = 1 / 8


class DeadRows(OwnMasks):
    """Computes a position only if something reads it, which each pass shows anew."""

    name = "dead_rows"
    # Its tensors are a subclass, which other code may trip over, so it has to win clearly.
    least_gain = 0.05
    fails_when_sharded = "a layer's weights are gone by the time the loss asks for its rows"

    def set_up(self) -> None:
        super().set_up()
        self._ledger = Ledger()
        self._open_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
        # The update at which each ledger was closed, for as long as it has tensors.
        self._closed_at: weakref.WeakKeyDictionary[Ledger, int] = weakref.WeakKeyDictionary()
        self._keeps_whole = self._has_warned = False
        self._cautious_updates, self._computed = _CAUTIOUS_UPDATES, ""
        # Updates until its gradients are held against plain ones, or None if they need not be.
        self._until_check: int | None = None
        self._loops_loss: LoopsLoss | None = None

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        super().obstacle(dry_run, trace)
        self._survey: str | float | None = None
        self._until_check, self._loops_loss, self.outdoes = None, None, ()
        modules = list(dry_run.model.modules())
        if dry_run.device.type not in _OVERHEAD:
            return f"it has no attention kernel for a {dry_run.device.type} device"
        if self.context.has_compiled_modules:
            return "the model is compiled, and compiled code cannot leave rows out"
        if trace.overwritten:
            return f"the forward pass overwrites {min(trace.overwritten)}, so rows cannot wait"
        kinds = (nn.Embedding, nn.Linear, nn.MultiheadAttention)
        self._entrances = [module for module in modules if isinstance(module, kinds)]
        if not any(len(op.shape) > 2 for op in trace.ops if op.name in ("embedding", "linear")):
            return "the model has no layer that works on sequences"
        self._work, self._operators = max(1, work_in(trace)), len(trace.ops)
        self._room = _SHARE_OF_FREE_MEMORY * free_memory(dry_run.device)
        self._with_buffers = [m for m in modules if any(b.ndim > 1 for b in m.buffers(False))]
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[bool] | str:
        threads = torch.get_num_threads() if conditions.device.type == "cpu" else 1
        self._overhead = _OVERHEAD[conditions.device.type] * threads * self._operators / self._work
        if self.context.broadcast(conditions.is_timed and self._overhead > 1):
            return "the model's layers are too small to repay it"
        if self._survey is None:
            self._survey = self._find_dead_share(dry_run, conditions)
        return self._survey if isinstance(self._survey, str) else [True]

    def _find_dead_share(self, dry_run: DryRun, conditions: Conditions) -> str | float:
        for tried in filter(None, (dry_run.sample, dry_run)):
            seen = self._observe(tried, True, loss := StandInLoss())
            dead = (self._ledger.whole_work - self._ledger.work) / (self._work * tried.share)
            if not isinstance(seen, str) and dead > _CLEARLY_DEAD:
                break
        if isinstance(seen, str):
            return seen
        dead = min(self.context.gather(dead))
        self._overhead = self.context.broadcast(self._overhead)
        if conditions.is_timed and dead < _LEAST_DEAD:
            return f"only {dead:.0%} of the first batch's arithmetic reaches no loss"
        if conditions.is_timed and self.context.broadcast(loss.is_up_to_the_loop):
            self._until_check, self._loops_loss = 1, LoopsLoss(dry_run.model)
            return 0.0
        self._until_check = 0
        if conditions.device.type == "cpu" and dead > _BEYOND_COMPILING + self._overhead:
            self.outdoes = ("compile",)
        return dead

    def usually_wins(self, conditions: Conditions) -> bool:
        # The overhead has been measured at over twice its estimate, on a deep model with LoRA.
        is_large = isinstance(self._survey, float) and self._survey > 0.1 + 4 * self._overhead
        return is_large and conditions.device.type == "cpu"

    def _observe(
        self, dry_run: DryRun, is_on: bool, loss: Any, **options: Any
    ) -> Observation | str:
        """A failure on any rank is one on all."""
        seen, failure, choice = None, None, self.choice
        try:
            self.choose(is_on)
            seen = observe(dry_run, [loss, self], **options)
        except Exception as error:
            failure = f"a dry run failed ({summarize(error)})"
        finally:
            self.choose(choice)
        return self.context.any_reason(failure) or seen or ""

    def begin_update(self, dry_run: DryRun) -> None:
        if self._until_check:
            self._until_check -= 1
        elif self._until_check is not None:
            self._until_check = None
            if reason := self._reason_against_loss() or self._reason_against_gradients(dry_run):
                self.step_back(reason)

    def _reason_against_loss(self) -> str | None:
        loss, self._loops_loss, reason = self._loops_loss, None, None
        if loss is None:
            return None
        if loss.moves_weights:
            reason = "the loop changes the weights between the forward pass and the loss"
        elif loss.foreign:
            reason = f"the loop's loss goes through {loss.foreign}, which may need plain tensors"
        elif loss.unread is not None and loss.unread < _LEAST_DEAD:
            reason = f"the loop's loss reads {1 - loss.unread:.0%} of the rows"
        return self.context.any_reason(reason)

    def _reason_against_gradients(self, dry_run: DryRun) -> str | None:
        if dry_run.sample and not self._reason_against_gradients(dry_run.sample):
            return None
        plain, ours = (
            self._observe(dry_run, is_on, StandInLoss(), output_gradients={})
            for is_on in (False, True)
        )
        if isinstance(plain, str) or isinstance(ours, str):
            return plain if isinstance(plain, str) else str(ours)
        is_narrow = dry_run.device.type != "cpu" or in_autocast_block()  # a GPU may use TF32
        is_narrow |= bool(dry_run.trace and dry_run.trace.is_autocast)
        is_narrow |= any(parameter.itemsize < 4 for parameter in dry_run.model.parameters())
        reason = difference(plain, ours, 16 if is_narrow else 32)
        return self.context.any_reason(reason and f"in a dry run, {reason}")

    @property
    def scope(self) -> str:
        return self._computed if self.applied else ""

    def install(self, undo: ExitStack) -> None:
        for module in self._entrances:
            around = self._with_output if isinstance(module, nn.Embedding) else self._with_inputs
            undo.callback(self.context.intercept(module, around))

    def _with_output(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return defer(output, self._ledger) if self.is_acting else output

    def _with_inputs(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_acting:  # self-attention is told by its arguments being one object
            deferred = {id(arg): arg for arg in args[:3]}
            deferred = {key: defer(arg, self._ledger) for key, arg in deferred.items()}
            args = [deferred.get(id(arg), arg) for arg in args]
        return forward(*args, **kwargs)

    def before_forward(self, call: Call) -> None:
        super().before_forward(call)
        if self.is_acting:
            self.is_acting = False
            call.function = functools.partial(self._run, weakref.ref(call), call.function)

    def _run(
        self, call: Callable[[], Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A pass that another method compiles or captures stays whole, so a trial compares both."""
        if torch.compiler.is_compiling() or call().is_compiled:
            return forward(*args, **kwargs)
        buffers = {memory_of(b) for module in self._with_buffers for b in module.buffers(False)}
        self._ledger = Ledger(self._note_late_read, self._room, buffers)
        self._open_ledgers.add(self._ledger)
        self.is_acting = True
        with torch.compiler.set_stance("force_eager"):
            output = forward(*args, **kwargs)
        return map_tensors(unpacked, output) if self._keeps_whole else hand_over(output)

    def after_forward(self, call: Call) -> None:
        if self._loops_loss is not None and torch.is_grad_enabled() and not call.is_dry_run:
            self._loops_loss.watch(call.output)

    def after_backward(self, backward: Backward) -> None:
        if self._loops_loss is not None:
            self._loops_loss.search(backward.loss_node)

    @property
    def needs_gradients(self) -> bool:
        """`gradients_ready` is the last moment before any weight moves."""
        return self.is_on

    def gradients_ready(self, update: Update) -> None:
        ledgers, self._open_ledgers = list(self._open_ledgers), weakref.WeakSet()
        if not ledgers:
            return
        if self._ledger.whole_work:
            share = self._ledger.work / self._ledger.whole_work
            self._computed = f"{share:.0%} of the last batch's arithmetic was needed"
        # A loop that collects outputs would hold far more memory in deferred ones.
        held = {updates for ledger, updates in self._closed_at.items() if ledger.weights}
        self._keeps_whole |= len(held) >= _CAUTIOUS_UPDATES
        for ledger in ledgers:
            if self._keeps_whole:
                complete(ledger)
            self._closed_at[ledger] = self.context.updates
            ledger.close(self._place_for_copies([w.tensor for w in ledger.trained_weights], ledger))
        self._cautious_updates -= 1

    def _place_for_copies(self, weights: list[Tensor], ledger: Ledger) -> torch.device | None:
        size, host = sum(weight.nbytes for weight in weights), torch.device("cpu")
        if weights and size * _WORK_PER_COPIED_BYTE <= ledger.work:
            return weights[0].device
        is_early = self._cautious_updates > 0
        return host if is_early and size < _SHARE_OF_FREE_MEMORY * free_memory(host) else None

    def _note_late_read(self, is_exact: bool) -> None:
        self._keeps_whole = True
        if not is_exact and not self._has_warned:
            self._has_warned = True
            warn(
                "after the weights had changed, the loop read positions that no loss had needed, "
                "so they were computed with the new weights. From now on they are computed "
                "before the update."
            )

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "keeps_whole": self._keeps_whole} if state else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._keeps_whole = bool(state.get("keeps_whole"))
