"""Finds a run that a comparison needs among those that `sooner run` has recorded."""

from collections.abc import Sequence

from sooner.comparing.recipes import Recipe
from sooner.records import store
from sooner.records.command import describe, hashed, named_values, without_seeds
from sooner.records.record import Record
from sooner.script.outcomes import Handover


def remembered(words: Sequence[str], recipe: Recipe, pattern: str, now: Handover) -> Record | None:
    """Of the same command and level, with the files and the machine of a run just made."""
    if recipe.keys() != {"level"} or not store.is_recording():
        return None
    command = describe(words, key := store.hashing_key())

    def facts(record: Record) -> tuple[object, ...]:
        arguments = without_seeds(named_values(record.arguments))
        return (
            arguments,
            record.level,
            record.options,
            record.pattern,
            record.source,
            record.machine,
        )

    wanted = Record(command.script, command.arguments, recipe["level"], 0.0)
    wanted.pattern, wanted.source, wanted.machine = hashed(key, pattern), now.source, now.machine
    for record in store.newest(command.script, lambda note: None):
        is_whole = record.status == "finished" and not record.is_resumed
        is_scored = record.score is not None and record.networks and record.seconds
        if is_whole and is_scored and facts(record) == facts(wanted):
            return record
    return None
