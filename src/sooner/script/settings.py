"""What sooner's commands tell a script's processes, through the environment."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from sooner.records.record import Record

NO_TRAINING = "the script trained no torch module"
_VARIABLE = "SOONER_RUN"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


@dataclass(frozen=True)
class Settings:
    # Keyword arguments of `boost`.
    options: dict[str, Any]
    # Each process that trains leaves a sign here, if anyone is to read it.
    folder: str = ""
    # Under `sooner run`, the script's first process. None where a command waits for a handover.
    first_process: int | None = None
    full_report: bool = False
    # Added to the script's own seeds, for a comparison whose command has no {seed}.
    seed_shift: int | None = None
    # The script's record before it has trained, and a path that gets it besides the history.
    record: str | None = None
    json_path: str | None = None
    # The pattern of its score.
    score: str | None = None
    # For `sooner explain`: the script ends once its plan has settled.
    stops_early: bool = False

    def environment(self) -> dict[str, str]:
        others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = [_STARTUP, *(entry for entry in others if entry not in ("", _STARTUP))]
        own = {"PYTHONPATH": os.pathsep.join(path), _VARIABLE: json.dumps(asdict(self))}
        return {**os.environ, **own}

    def new_record(self) -> Record:
        fields = json.loads(self.record or Record("", [], "", 0.0).as_json())
        del fields["version"]
        return Record(**fields)

    @classmethod
    def of_this_process(cls) -> "Settings | None":
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
