"""Python runs this before the script, and before each Python process that the script starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    sys.path.remove(os.path.dirname(__file__))
    # The environment's own sitecustomize, which this one hides, still runs.
    if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
    if importlib.util.find_spec("sooner"):  # a script may start any other Python
        from sooner.script.start import start

        start()
    elif f'"first_process": {os.getpid()},' in os.environ.get("SOONER_RUN", ""):
        print(
            f"sooner: nothing is boosted, since {sys.executable} cannot import sooner. Install it "
            "in that environment.",
            file=sys.stderr,
        )


if __name__ == "sitecustomize":
    _start()
