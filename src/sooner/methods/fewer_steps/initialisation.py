"""Gives fresh weights a better start than default initialisation does."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sooner.methods.fewer_steps.base import RuleBased
from sooner.profile.blocks import branch_scales
from sooner.profile.freshness import sign_of_training
from sooner.profile.roles import normalized_embeddings, position_tables
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, Update
from sooner.runtime.method import Stage

_BRANCH_SCALE, _EMBEDDING_SCALE = 0.2, 0.1
# Over the size of the noise that they replace.
_SINUSOID_SCALE = 2


class Initialisation(RuleBased):
    """Shrinks the last norm scale of each residual branch, and unit-variance embeddings.

    It acts at the first training pass, so that it sees weights that were loaded after `boost`.
    The automatic choice waits for that update's loss, and acts just before the weights move.
    It also turns a learnt table of positions into sinusoids.
    """

    name = "initialisation"
    stage = Stage.INITIALISATION
    fails_when_sharded = "it changes weights while FSDP holds gathered copies of them"

    def set_up(self) -> None:
        super().set_up()
        self._outcome: tuple[bool, str] | None = None
        self._has_plan = False

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._scales, self._embeddings = branch_scales(trace), normalized_embeddings(trace)
        self._positions = position_tables(trace) if self.is_automatic else []
        # Asked before any weight changes, so that the verdict is on the user's own.
        self._is_pretrained = self.context.is_pretrained
        self._has_plan = True
        return None

    def before_forward(self, call: Call) -> None:
        # A pass that is about to fail, or to create lazy weights, comes without a plan.
        if self._has_plan and self.applied is None and not self.is_automatic:
            self._act()

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        if self.applied and self._outcome is None:
            self._act()

    def _act(self) -> None:
        if reason := self._obstacle() or self._initialise():
            self.stand_aside(reason)
        self._outcome = (bool(self.applied), self.detail)

    def _obstacle(self) -> str | None:
        # Checked anew, whatever the user said: trained weights must never be lost.
        if self.context.updates or self._is_pretrained or sign_of_training(self.context.model):
            return "the weights are trained"
        return None

    @torch.no_grad()
    def _initialise(self) -> str | None:
        trained = self.context.trained_parameters()
        scales = [p for p in self._scales if p in trained and bool((p == 1).all())]
        tables = [p for p in self._embeddings if p in trained and _has_unit_variance(p)]
        positions = [p for p in self._positions if p in trained and p.std() > 0]
        # Small scales harm a run that stops at a high learning rate.
        if scales and self.is_automatic and not self._own_schedule.is_planned:
            if not (tables or positions):
                return "it shrinks residual branches only in a loop with a scheduler"
            scales = []
        if not (scales or tables or positions):
            return "no residual branch ends in a norm at scale 1, and no embedding has variance 1"
        for parameters, factor in ((scales, _BRANCH_SCALE), (tables, _EMBEDDING_SCALE)):
            for parameter in parameters:
                parameter.mul_(factor)
        for table in positions:
            waves = _sinusoids(*table.shape).to(table) * (_SINUSOID_SCALE * float(table.std()))
            table.copy_(waves.where(self._learnt_rows(table), table))
        notes = {
            f"residual branches start at scale {_BRANCH_SCALE}": len(scales),
            f"embeddings start at {_EMBEDDING_SCALE} of their size": len(tables),
            "table of positions starts as sinusoids": len(positions),
        }
        self.report_applied("; ".join(f"{count} {note}" for note, count in notes.items() if count))
        return None

    def _learnt_rows(self, table: nn.Parameter) -> Tensor:
        """A row for padding gets no gradient, so it would keep any value that we gave it."""
        rows = table.any(1, keepdim=True)
        for module in self.context.model.modules():
            index = getattr(module, "padding_idx", None)
            if isinstance(module, nn.Embedding) and module.weight is table and index is not None:
                rows[index] = False
        return rows

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"outcome": self._outcome}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if state["outcome"] is not None and len(state["outcome"]) != 2:
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._outcome = state["outcome"]
        if self._outcome is not None and self.is_undecided:  # as earlier releases saved it
            self._verdict = "" if self._outcome[0] else self._outcome[1]
        self.applied, self.detail = self._outcome or (None, RuleBased.detail)


@torch.no_grad()
def would_start_embeddings(trace: Trace) -> bool:
    """Whether the automatic choice changes a fresh model's embeddings or positions."""
    tables = filter(_has_unit_variance, normalized_embeddings(trace))
    positions = (table for table in position_tables(trace) if table.std() > 0)
    return any(table.requires_grad for table in (*tables, *positions))


def _has_unit_variance(table: nn.Parameter) -> bool:
    return bool(0.8 < table.float().std() < 1.2)


def _sinusoids(positions: int, width: int) -> Tensor:
    """Of mean square 1, with wavelengths from four positions to four times the table's length."""
    frequencies = torch.logspace(0, -1, math.ceil(width / 2), base=positions) * math.pi / 2
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width] * math.sqrt(2)
