"""What `sooner run` and `sooner compare` tell a script's processes, through the environment."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

NO_TRAINING = "the script trained no model with a torch optimizer"
_VARIABLE = "SOONER_RUN"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


@dataclass(frozen=True)
class Settings:
    # Keyword arguments of `boost`.
    options: dict[str, Any]
    # Each process that trains leaves a file here.
    folder: str
    # Under `sooner run`, the script's first process. None in a comparison, which prints nothing.
    first_process: int | None = None
    full_report: bool = False
    # Added to the script's own seeds, for a comparison whose command has no {seed}.
    seed_shift: int | None = None

    def environment(self) -> dict[str, str]:
        others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = [_STARTUP, *(entry for entry in others if entry not in ("", _STARTUP))]
        own = {"PYTHONPATH": os.pathsep.join(path), _VARIABLE: json.dumps(asdict(self))}
        return {**os.environ, **own}

    @classmethod
    def of_this_process(cls) -> "Settings | None":
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
