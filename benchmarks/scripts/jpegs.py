"""A loop that decodes JPEGs, with `boost`'s loader tuning alone and with each hand-set loader."""

import argparse
import hashlib
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import sooner
from benchmarks.harness import Results, describe_machine, table
from sooner.methods import Loader

_FILES, _EPOCHS, _STORED_SIZE, _SIZE = 640, 8, 192, 32
_HAND_SET = {
    f"num_workers={workers}, persistent": {"num_workers": workers, "persistent_workers": True}
    for workers in (1, 2, 3)
}
_ARMS = {"main process": {}, **_HAND_SET, "sooner": {}}


class Jpegs(Dataset):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.files[index]) as image:
            pixels = np.array(image.resize((_SIZE, _SIZE)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, index % 10


def _train(files: list[Path], arm: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    layers = (nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, 2), nn.ReLU(), nn.Flatten())
    model = nn.Sequential(*layers, nn.Linear(32 * 14 * 14, 10))
    optimizer, digest = torch.optim.SGD(model.parameters(), 0.01), hashlib.sha256()
    # With a generator of its own, the order does not depend on how often workers are seeded.
    order = RandomSampler(files, generator=torch.Generator().manual_seed(seed))
    loader, run = DataLoader(Jpegs(files), 32, sampler=order, **_ARMS[arm]), None
    start = time.perf_counter()
    if arm == "sooner":
        others = [kind for kind in sooner.methods.REGISTRY if kind not in (Loader.name, "tf32")]
        run = sooner.boost(model, optimizer, skip=others, epochs=_EPOCHS, loader=loader)
    for _ in range(_EPOCHS):
        for x, y in loader:
            digest.update(x[:, :, ::4, ::4].numpy().tobytes() + y.numpy().tobytes())
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    figures = {"seconds": time.perf_counter() - start, "batches": digest.hexdigest()}
    if run is not None:
        figures |= {"summary": run.summary(), "loader": run.as_dict()["methods"][Loader.name]}
        run.remove()
    return figures


def _runs(arm: str, measurements: dict[str, Any]) -> list[dict[str, Any]]:
    return [run for key, run in measurements.items() if key.startswith(f"{arm}/")]


def summary(measurements: dict[str, Any]) -> str:
    plain, rows = [run["batches"] for run in _runs("main process", measurements)], []
    for arm in _ARMS:
        runs = _runs(arm, measurements)
        seconds = [run["seconds"] for run in runs]
        times = [f"{median(seconds):.2f} s", f"{min(seconds):.2f} to {max(seconds):.2f} s"]
        rows.append([arm, *times, "Yes" if [run["batches"] for run in runs] == plain else "No"])
    return table(["Loader", "Median of the seeds", "Range", "Same batches"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scripts.jpegs", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with JPEGs in it")
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    results = Results(arguments.out, describe_machine("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        sources = sorted(arguments.data.rglob("*.jpg"))[:_FILES]
        files = [Path(folder, f"{index}.jpg") for index in range(len(sources))]
        for source, file in zip(sources, files, strict=True):
            Image.open(source).convert("RGB").resize((_STORED_SIZE,) * 2).save(file, quality=90)
        _train(files[:32], "sooner", 0)  # imports and kernels
        for seed in arguments.seeds:
            for arm in _ARMS:
                results.measure(f"{arm}/{seed}", _train, files, arm, seed)
    print(summary(results.measurements))
    for run in _runs("sooner", results.measurements):
        print(run["summary"], run["loader"]["detail"], sep="\n")


if __name__ == "__main__":
    main()
