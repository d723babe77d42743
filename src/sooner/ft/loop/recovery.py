"""Brings all ranks to one step and one state: from a replica, or else from a checkpoint."""

from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from sooner.distributed.collectives import Collectives, encode, gathered
from sooner.errors import ConfigError
from sooner.ft.checkpoints.folder import Checkpoints, refuse_to_start_over
from sooner.ft.checkpoints.packing import broadcast_state
from sooner.ft.cluster import Unrecoverable
from sooner.ft.loop.progress import Progress
from sooner.ft.loop.votes import Standing, common_step, trusted


class Recovery:
    def __init__(self, progress: Progress, part: int, checkpoints: Checkpoints | None) -> None:
        self._progress, self._part, self._checkpoints = progress, part, checkpoints
        # The ranks whose state was wrong, and where the state came from.
        self.corrupted: list[int] = []
        self.source = "replicas"

    def run(self, collectives: Collectives | None) -> None:
        progress = self._progress
        if progress.step is None:
            progress.go_back()
        standings = self._standings(collectives)
        step = common_step(standings)
        if step is not None and any(s.step is not None and s.step > step for s in standings):
            if progress.step is not None and progress.step > step:
                progress.go_back()
            standings = self._standings(collectives)
        donors = self._donors(standings)
        if donors is None:
            self._start_over(collectives)
            donors = self._donors(standings := self._standings(collectives))
        assert donors is not None
        for donor in donors:
            needy = [
                standing
                for standing in standings
                if standing.part == donor.part
                # In the first step, ranks may differ in what autotuning has decided.
                if (standing.step, standing.checksum) != (donor.step, donor.checksum)
                or standing.needs_rerun != donor.needs_rerun
                or not donor.step
            ]
            self.corrupted += [
                s.rank for s in needy if s.step == donor.step and s.checksum != donor.checksum
            ]
            if collectives is not None and any(standing.rank != donor.rank for standing in needy):
                state = progress.state() if collectives.rank == donor.rank else None
                keeps = any(standing.rank == collectives.rank for standing in needy)
                if state := broadcast_state(collectives, donor.rank, state, keeps=keeps):
                    progress.load(state)
        progress.checksum_after_update = next(d.checksum for d in donors if d.part == self._part)

    def _standings(self, collectives: Collectives | None) -> list[Standing]:
        progress, checksum = self._progress, self._progress.replica.checksum()
        is_unchanged = progress.checksum_after_update in (None, checksum)
        own = Standing(
            progress.rank,
            self._part,
            progress.step,
            checksum,
            is_unchanged,
            progress.bookmarks.needs_rerun,
        )
        return [Standing(*fields) for fields in gathered(collectives, astuple(own))]

    def _donors(self, standings: list[Standing]) -> list[Standing] | None:
        step, donors = common_step(standings), []
        for part in sorted({standing.part for standing in standings}):
            replicas = trusted([s for s in standings if (s.part, s.step) == (part, step)])
            if step is None or not replicas:
                return None
            donors.append(min(replicas, key=lambda replica: replica.needs_rerun))
        return donors

    def _start_over(self, collectives: Collectives | None) -> None:
        """From the newest checkpoint that has every part, or else from the first weights."""
        progress, checkpoints = self._progress, self._checkpoints
        progress.step = None
        if checkpoints is not None:
            checkpoints.wait()
        own = (
            progress.is_new,
            checkpoints.steps() if checkpoints else [],
            encode(progress.own_start),
            progress.own.batches.plan,
        )
        are_new, listings, table, plans = zip(*gathered(collectives, own), strict=True)
        steps = sorted({step for listing in listings for step in listing}, reverse=True)
        for step in steps:
            if self._load_checkpoint(collectives, step):
                self.source = "checkpoint"
                return
        unusable = checkpoints.damaged | checkpoints.incomplete if checkpoints else {}
        problems = {str(path): text for path, text in unusable.items()}
        refuse_to_start_over(
            {path: text for each in gathered(collectives, problems) for path, text in each.items()}
        )
        if not all(are_new):
            raise Unrecoverable(
                "No rank holds a state that can be trusted, and no checkpoint does."
            )
        self._begin(collectives, list(table), plans)

    def _load_checkpoint(self, collectives: Collectives | None, step: int) -> bool:
        assert self._checkpoints is not None
        state, refusal = None, None
        try:
            if state := self._checkpoints.read(step, self._progress.replica.counterparts):
                state = self._progress.fitted(state)
        except ConfigError as error:
            refusal = str(error)
        findings = gathered(collectives, (self._part, state is not None, refusal))
        if refusal := next((refusal for _, _, refusal in findings if refusal), None):
            raise ConfigError(refusal)
        if {part for part, _, _ in findings} != {part for part, has, _ in findings if has}:
            return False
        if state is not None:
            self._progress.load(state)
        self._checkpoints.note_loaded(step)
        return True

    @torch.no_grad()
    def _begin(self, collectives: Collectives | None, table: list[Tensor], plans: Any) -> None:
        """As under DDP, all take rank 0's weights and buffers. Shards stay where they are."""
        progress, self.source = self._progress, "start"
        if collectives is not None and not progress.replica.is_sharded:
            state = progress.replica.state() if collectives.rank == 0 else None
            if state := broadcast_state(
                collectives, 0, state and state["model"], keeps=collectives.rank > 0
            ):
                progress.replica.load({**progress.replica.state(), "model": state})
            progress.own_start = {
                **progress.own_start,
                "buffers": progress.own.capture()["buffers"],
            }
            table = collectives.gather(encode(progress.own_start))
        parts, batches = gathered(collectives, self._part), progress.own.batches
        plan = {key: [each[key][0] for each in plans] for key in ("loaders", "seeds")}
        batches.follow(plans[0] | plan, progress.rank, len(plans))
        progress.table, progress.is_new = table, False
        progress.step = 0 if parts.index(self._part) == progress.rank else None
