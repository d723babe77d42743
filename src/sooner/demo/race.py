"""Trains one network twice, plain and boosted, and shows the result."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import sooner
from sooner.demo import training
from sooner.demo.data import Dataset, load
from sooner.demo.resnet import ResNet
from sooner.errors import printable
from sooner.levels import share_of_usual_steps

_BATCH_SIZE, _RATE = 128, 0.2
_MOST_IMAGES = 10_000
_EVALUATIONS = 8


@dataclass
class Arm:
    name: str
    steps: int
    level: str | None = None
    seconds: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    report: str = ""


def run_demo(data_path: Path | None, steps: int, plot_path: Path, level: str = "fast") -> None:
    # Paths and class names are the user's text, not markup.
    console = Console(markup=False, highlight=False, emoji=False)
    data = load(data_path, _MOST_IMAGES)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    say = console.print
    say(
        printable(
            f"ResNet-8 on {data.name}: {len(data.train):,} to train, {len(data.test):,} to test"
        )
    )
    for note in data.notes:
        say(printable(note))
    share = share_of_usual_steps(["muon", "resizing"] if level == "fast" else [])
    with Progress(console=console) as progress:
        # Start-up costs fall on neither arm. Plain goes first, as boost may tune the allocator.
        _train(Arm("warm-up", 2), data, device, Progress(disable=True))
        plain, boosted = Arm("plain", steps), Arm("boosted", max(1, round(share * steps)), level)
        for arm in (plain, boosted):
            _train(arm, data, device, progress)
    say(boosted.report, soft_wrap=True)
    say(_table(plain, boosted, device))
    _plot([plain, boosted], plot_path)
    say("One seed each. Times include the probe, and leave out evaluation.")
    say(printable(f"Plot of accuracy against time: {plot_path}"), soft_wrap=True)


def _train(arm: Arm, data: Dataset, device: torch.device, progress: Progress) -> None:
    steps = arm.steps
    torch.manual_seed(0)
    model = ResNet((1, 1, 1), channels=data.train.images.shape[1], classes=data.classes).to(device)
    optimizer = training.make_optimizer(model, _RATE)
    scheduler = training.make_scheduler(optimizer, steps)
    batches = training.batches(data.train, _BATCH_SIZE, seed=0)
    checkpoints = {-(-steps * part // _EVALUATIONS) for part in range(1, _EVALUATIONS + 1)}
    task = progress.add_task(arm.name, total=steps)

    elapsed, start = 0.0, time.perf_counter()
    run = sooner.boost(model, optimizer, arm.level, total_steps=steps) if arm.level else None
    for step, (x, y) in zip(range(1, steps + 1), batches, strict=False):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        progress.advance(task)
        if step in checkpoints:
            loss.item()  # waits for a GPU to finish
            elapsed += time.perf_counter() - start
            arm.seconds.append(elapsed)
            arm.accuracies.append(training.accuracy(model, data.test))
            start = time.perf_counter()
    if run is not None:
        arm.report = run.report()
        run.remove()


def _table(plain: Arm, boosted: Arm, device: torch.device) -> Table:
    table = Table("run", title=f"level {boosted.level!r} on {device.type}")
    for heading in ("steps", "time", "test accuracy", "speed"):
        table.add_column(heading, justify="right")
    for arm in (plain, boosted):
        speed = plain.seconds[-1] / arm.seconds[-1]
        table.add_row(
            arm.name,
            str(arm.steps),
            f"{arm.seconds[-1]:.1f} s",
            f"{arm.accuracies[-1]:.1%}",
            f"{speed:.2f}×",
        )
    return table


def _plot(arms: list[Arm], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="training time (s)", ylabel="test accuracy (%)")
    for arm in arms:
        axes.plot(arm.seconds, [100 * value for value in arm.accuracies], "o-", label=arm.name)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=150)
