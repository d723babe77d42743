"""What the blocks of one forward pass have in common, and what is learnt from pass to pass."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from sooner._torch_private import next_node_number, running_node_number
from sooner.transforms.folding.head import Head
from sooner.transforms.folding.layout import Layout
from sooner.transforms.folding.lookups import Lookups
from sooner.transforms.folding.partial import Uses
from sooner.transforms.folding.route import Route
from sooner.transforms.folding.tape import Tape

# After every so many passes in a row with nothing to fold, one more is skipped between two looks.
_PATIENCE, _LONGEST_PAUSE = 2, 16


@dataclass
class Habits:
    """What a loop has been seen to read. A wrong entry costs time, and never changes a result."""

    # Why padding is computed, if it is.
    keeps_padding: str = ""
    reads_cache: bool = False
    reads_logits: bool = False
    # Whether outputs have to be plain tensors, with nothing left to compute.
    needs_all: bool = False
    # Whether a pass may be repeated in a way that cannot be folded, and must get the same dropout.
    keeps_masks: bool = False
    # For a block, by name: the only positions of its output that are read. None if that has failed.
    positions: dict[str, list[int]] | None = field(default_factory=dict)
    # Passes in a row that had nothing to fold, and those to come that will not be looked at.
    misses: int = 0
    pause: int = 0

    def keep_all(self, reason: str) -> None:
        self.keeps_padding = reason
        self.reads_cache = self.reads_logits = self.needs_all = True

    def note_waste(self) -> None:
        self.reads_logits = True

    def learn(self, outcome: "Outcome") -> None:
        if self.positions is not None and outcome.positions:
            self.positions = outcome.positions
        if outcome.has_looked:
            self.misses = 0 if outcome.computed_rows < outcome.rows else self.misses + 1
            self.pause = min(self.misses // _PATIENCE, _LONGEST_PAUSE)


@dataclass
class Outcome:
    """Of one pass."""

    has_looked: bool = True
    # Summed over the blocks that left rows out, and over all that could have.
    computed_rows: int = 0
    rows: int = 0
    shares: bool = False
    has_waiting_logits: bool = False
    keeps_padding: str = ""
    # By the names of the blocks that ran plain.
    reasons: dict[str, str] = field(default_factory=dict)
    # For the last blocks: the positions that were read, if no stand-in has left the pass.
    positions: dict[str, list[int]] = field(default_factory=dict)

    @property
    def has_acted(self) -> bool:
        return self.has_waiting_logits or self.computed_rows < self.rows

    @property
    def description(self) -> str:
        parts = []
        if self.computed_rows < self.rows:
            share, sharing = self.computed_rows / self.rows, ", with shared prefixes once"
            parts.append(f"{share:.0%} of the last batch's rows ran{sharing * self.shares}")
            parts += [f"padding ran too, since {self.keeps_padding}"] * bool(self.keeps_padding)
        for name, reason in list(self.reasons.items())[:1]:
            parts.append(f"`{name}` ran plain, since {reason}" if name else reason)
        if self.has_waiting_logits:
            parts.append("the head ran on the rows that were read")
        return "; ".join(parts) or "nothing was left out of the last batch"


class Log:
    """The routes of a pass, for a checkpoint that repeats a block. The autograd graph holds it."""

    def __init__(self) -> None:
        self.first = self.last = next_node_number()
        # For each call of a block: the number of its first autograd node, and its route.
        self.routes: dict[nn.Module, list[tuple[int, Route | None]]] = {}

    def add(self, block: nn.Module, route: Route | None) -> None:
        self.routes.setdefault(block, []).append((next_node_number(), route))


class Reading:
    """Learns from a read of what a pass has left out."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self.has_picked = self.is_of_cache = False

    def fill_cache(self, tape: Tape) -> None:
        self.is_of_cache = True
        tape.complete()

    def __call__(self) -> None:
        habits = self._habits
        if self.is_of_cache:
            habits.reads_cache = True
        elif self.has_picked:
            habits.positions = None
        elif habits.keeps_padding:
            habits.needs_all = True
        else:
            habits.keeps_padding = "the model or the loop reads its padding"


class Pass:
    def __init__(self, inputs: list[Tensor], habits: Habits, is_sharded: bool) -> None:
        self._is_sharded = is_sharded
        self.inputs, self.habits, self.reading = inputs, habits, Reading(habits)
        self.log, self.lookups, self.outcome = Log(), Lookups(), Outcome(not habits.pause)
        self.outcome.keeps_padding = habits.keeps_padding
        habits.pause = max(0, habits.pause - 1)
        # With the arguments that they were read from, which so keep their identities.
        self.layouts: dict[Hashable, tuple[Layout, list[Tensor]]] = {}
        # With the folded arguments.
        self.routes: dict[Hashable, tuple[Route, dict[int, Tensor]]] = {}
        # The newest output of a block, and its layout.
        self.newest: tuple[weakref.ref[Tensor], Layout] | None = None
        self.uses: list[tuple[str, Uses]] = []
        # By identity: the caches that wait, each with the blocks that have been given it.
        self.caches: dict[int, set[nn.Module]] = {}
        self._tape: Tape | None = None

    def tape(self, device: torch.device) -> Tape:
        if self._tape is None or self._tape.is_read:
            self._tape = Tape(device, self.reading, self._is_sharded)
        return self._tape

    def end(self, room: float) -> Tape | None:
        """Returns the tape, if anything that has left the pass still lacks rows."""
        self.log.last = next_node_number()
        if self._tape is None:
            return None
        reference, is_read, self._tape = weakref.ref(self._tape), self._tape.is_read, None
        if (tape := reference()) is not None:
            if not tape.seal(room):
                self.habits.keep_all("a copy of the weights would not fit")
        elif not is_read:
            others = {name for name, uses in self.uses if not uses.positions}
            for name, uses in self.uses:
                if name not in others and uses.positions:
                    self.outcome.positions.setdefault(name, []).extend(sorted(uses.positions))
        return tape


class _Running(threading.local):
    current: Pass | None = None
    route: tuple[nn.Module, Route] | None = None


class Passes:
    """Those of one model that are running, or that are not yet done with."""

    def __init__(self) -> None:
        self.running = _Running()
        self.logs: weakref.WeakSet[Log] = weakref.WeakSet()
        self.waiting: weakref.WeakSet[Tape] = weakref.WeakSet()
        self.heads: weakref.WeakSet[Head] = weakref.WeakSet()

    def repeated_route(self, block: nn.Module) -> Route | None:
        """In a backward pass, the route that the block took in the forward pass."""
        if (node := running_node_number()) is not None:
            for log in self.logs:
                if log.first <= node < log.last and (calls := log.routes.get(block)):
                    earlier = [route for first, route in calls if first <= node]
                    return earlier[-1] if earlier else calls[0][1]
        return None
