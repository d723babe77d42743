"""An `ImageFolder` of JPEGs, with the loader's default and with each hand-set loader.

The step sleeps, which leaves the cores as idle as a GPU's step does.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

import sooner
from benchmarks.harness import Results, describe_machine, table
from benchmarks.peers import import_peer

_BATCH, _BATCHES, _EPOCHS, _SIZE, _STEPS_MS = 64, 50, 2, 128, (10, 50)
_HAND_SET = {
    f"num_workers={workers}, persistent": {"num_workers": workers, "persistent_workers": True}
    for workers in (1, 2, 3)
}
_ARMS = {"main process": {}, **_HAND_SET, "sooner": {}}


def _images(folder: Path) -> Any:
    vision = import_peer("torchvision")
    steps = vision.transforms
    pipeline = [steps.RandomResizedCrop(_SIZE), steps.RandomHorizontalFlip(), steps.ToTensor()]
    pipeline.append(steps.Normalize([0.5] * 3, [0.25] * 3))
    return vision.datasets.ImageFolder(folder, steps.Compose(pipeline))


def _train(images: Any, arm: str, step_ms: int, seed: int, batches: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    chosen = Subset(images, torch.randperm(len(images))[: batches * _BATCH].tolist())
    model, run = torch.nn.Linear(3, 1), None
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(chosen, _BATCH, shuffle=True, **_ARMS[arm])
    start = time.perf_counter()
    if arm == "sooner":
        run = sooner.boost(model, optimizer, "O0", config={"loader": {}}, loader=loader)
    for _ in range(_EPOCHS):
        for x, _ in loader:
            model(x[:, :, 0, 0]).mean().backward()
            optimizer.step()
            time.sleep(step_ms / 1e3)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "loader": run and run.as_dict()["methods"]["loader"]["detail"]}


def _in_fork(*arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_train, *arguments).result()


def summary(measurements: dict[str, Any]) -> str:
    def cell(arm: str, step_ms: int) -> str:
        prefix = f"{step_ms}/{arm}/"
        seconds = [run["seconds"] for key, run in measurements.items() if key.startswith(prefix)]
        return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"

    rows = [[arm, *(cell(arm, step_ms) for step_ms in _STEPS_MS)] for arm in _ARMS]
    return table(["Loader", *(f"A step of {step_ms} ms" for step_ms in _STEPS_MS)], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scripts.jpegs", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of JPEGs for each class")
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # idle threads of torch's would spin on the cores
    results, images = Results(arguments.out, describe_machine("cpu")), _images(arguments.data)
    for path, _ in images.samples:  # or the first arm alone would wait for the disk
        Path(path).read_bytes()
    _train(images, "sooner", 0, 0, 1)  # imports
    for seed in arguments.seeds:
        for step_ms in _STEPS_MS:
            for arm in _ARMS:
                key = f"{step_ms}/{arm}/{seed}"
                results.measure(key, _in_fork, images, arm, step_ms, seed, _BATCHES)
    print(summary(results.measurements))


if __name__ == "__main__":
    main()
