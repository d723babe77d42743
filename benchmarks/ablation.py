"""Level "fast" on ResNet-20 with one method left out at a time, at the same number of steps."""

from benchmarks.arms import Arm
from benchmarks.harness import Options, Results, table
from benchmarks.headline import FAST
from benchmarks.tasks import TASKS
from benchmarks.whole_runs import train
from sooner.comparing.recipes import without

_TASK = "resnet"
_METHODS = ("muon", "resizing", "progressive_freezing", "initialisation")


def run(results: Results, options: Options) -> str:
    task = TASKS[_TASK]
    steps = 10 if options.quick else round(task.share * task.steps)
    arms = {"fast": (FAST, steps)}
    arms |= {f"without {name}": (Arm(boost=without(FAST.boost, name)), steps) for name in _METHODS}
    rate, seed = options.rate or task.rate, options.seeds[0]
    runs = results.measure(f"ablation/seed {seed}", train, _TASK, arms, options, rate, seed)
    rows = [[label, f"{run['seconds']:.0f}", f"{run['test']:.1f}"] for label, run in runs.items()]
    return table([f"{runs['fast']['steps']} steps", "Seconds", "Test accuracy (%)"], rows)
