"""Runs a command on the simulated device: python -m tests.simulated (cuda | mps | xpu) COMMAND"""

import os
import sys

from . import environment, why_unavailable

if len(sys.argv) < 3 or sys.argv[1] not in ("cuda", "mps", "xpu"):
    sys.exit(__doc__)
if reason := why_unavailable():
    sys.exit(reason)
os.execvpe(sys.argv[2], sys.argv[2:], environment(sys.argv[1]))
