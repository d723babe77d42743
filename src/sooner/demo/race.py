"""A comparison of three runs: plain, boosted, and plain in the boosted run's time."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F

from sooner.comparing import plot, terminal
from sooner.comparing.comparison import Arm, Comparison
from sooner.comparing.functions import Function
from sooner.comparing.ledger import Ledger, open_comparison
from sooner.comparing.measuring import Booster
from sooner.comparing.recipes import EQUAL_TIME, PLAIN, PLAIN_RECIPE, Recipe
from sooner.comparing.tasks import TaskSource
from sooner.comparing.trials import Trial
from sooner.demo import training
from sooner.demo.data import Dataset, load
from sooner.demo.resnet import ResNet
from sooner.errors import TaskError, printable

_BATCH_SIZE, _RATE = 128, 0.2
_MOST_IMAGES = 10_000
_EVALUATIONS = 8
# With this share of the steps, level "fast" matched the benchmarks' ResNet, which trains alike.
_SHARE_OF_STEPS = 0.65
# In points of accuracy: about what two seeds differ by.
_MARGIN = 1.0


def _task(data: Dataset, boost: Booster, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ResNet((1, 1, 1), channels=data.train.images.shape[1], classes=data.classes).to(device)
    optimizer = training.make_optimizer(model, _RATE)
    scheduler = training.make_scheduler(optimizer, steps)
    batches = training.batches(data.train, _BATCH_SIZE, seed)
    checkpoints = {-(-steps * part // _EVALUATIONS) for part in range(1, _EVALUATIONS + 1)}
    boost(model, optimizer)
    for step, (x, y) in zip(range(1, steps + 1), batches, strict=False):
        F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step in checkpoints:
            score = boost.record(lambda: 100 * training.accuracy(model, data.test))
    return score


def run_demo(data_path: Path | None, steps: int, plot_path: Path, level: str = "fast") -> None:
    say = functools.partial(terminal.plain_console().print, soft_wrap=True)
    data = load(data_path, _MOST_IMAGES)
    sizes = f"{len(data.train):,} to train, {len(data.test):,} to test"
    for line in (f"ResNet-8 on {data.name}: {sizes}", *data.notes):
        say(printable(line))
    comparison = _race(data, steps, level)
    say(comparison.runs[1].report)
    terminal.show(comparison)
    figure = plot.score_against_time(comparison)
    figure.axes[0].set_ylabel("test accuracy (%)")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(plot_path, dpi=200)
    say(printable(f"Plot of accuracy against time: {plot_path}"))


def _race(data: Dataset, steps: int, level: str) -> Comparison:
    task = Function(TaskSource.from_function(functools.partial(_task, data)))
    comparison = open_comparison(task, steps, "max", None)
    share = _SHARE_OF_STEPS if level == "fast" else 1
    with task.processes, terminal.progress(lambda: None) as announce:
        ledger = Ledger(comparison, task, None, None, None)
        ledger.announce = announce

        def run(name: str, recipe: Recipe, length: float) -> Trial:
            trial = ledger.run(name, recipe, max(1, round(length)), 0, 0.0)
            if trial.error is not None:
                raise TaskError(f"The {name} run failed: {trial.error}.\n{trial.traceback}")
            return trial

        plain = run(PLAIN, PLAIN_RECIPE, steps)
        boosted = run("boosted", {"level": level}, share * steps)
        gain = plain.seconds / boosted.seconds
        short = run(EQUAL_TIME, PLAIN_RECIPE, steps / gain)
    has_reached = boosted.score >= plain.score - _MARGIN
    label = f"level {level!r}" + ", score not reached" * (not has_reached)
    comparison.arms = [
        Arm(trial.recipe, outcome, trial.steps, trial.seconds, trial.score, ratio)
        for trial, outcome, ratio in (
            (plain, "the reference", 1.0),
            (boosted, label, gain if has_reached else None),
            (short, "plain, in the time of boosted", None),
        )
    ]
    comparison.verdict = (
        "Scores are test accuracy in percent, from one seed. Sooner is the ratio of the times, "
        "which include autotuning and leave out evaluation. A run gets one only if its score is "
        f"within {_MARGIN:g} point of plain's."
    )
    comparison.notes = ["For a verdict on your own model, see `sooner compare --help`."]
    return comparison
