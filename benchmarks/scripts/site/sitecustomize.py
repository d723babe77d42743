"""Runs before a measured script, plain or boosted, and gives one without a seed a seed."""

import os
import random
import sys
from importlib.machinery import PathFinder


def _seed_numpy(numpy, seed: int) -> None:
    numpy.random.seed(seed)
    # Optuna and Keras make generators of their own.
    numpy.random.bit_generator.randbits = random.Random(seed).getrandbits


def _seed_torch(torch, seed: int) -> None:
    manual_seed = torch.manual_seed
    torch.manual_seed = lambda own: manual_seed(int(own) + seed)
    manual_seed(seed)
    # torchvision's compiled operators do not load beside a CPU-only torch, yet it needs two names.
    if not torch.version.cuda:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


class _Finder:
    """Waits for the script's own imports, so that a launcher imports no more than it would."""

    def find_spec(self, name, path, target=None):
        if name not in _SEEDERS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        class Loader(type(spec.loader)):
            def exec_module(self, module):
                execute(module)
                _SEEDERS[name](module, _SEED)

        spec.loader = Loader(name, spec.origin)
        return spec


_SEEDERS, _SEED = {"numpy": _seed_numpy, "torch": _seed_torch}, int(os.environ["BENCHMARK_SEED"])
random.seed(_SEED)
sys.meta_path.insert(0, _Finder())
