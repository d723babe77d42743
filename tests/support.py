import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from sooner.methods import REGISTRY
from sooner.shards import whole
from sooner.transforms.base import Transform

# `make gpu` and the simulated device set it, for the contract suite and tests/gpu.
DEVICE = os.environ.get("SOONER_TEST_DEVICE", "cpu")
AUTOTUNED = [kind for kind in REGISTRY.values() if issubclass(kind, Transform)]
SLOW_IMPORTS = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "pytest",
    "sooner.methods",
    "sooner.ft",
]


def vectors(name):
    return json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected), atol=1e-4, rtol=1e-4)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def load_values(model, values):
    loaded = model.load_state_dict({k: torch.tensor(v) for k, v in values.items()}, strict=False)
    assert not loaded.unexpected_keys
    assert all(key.endswith("num_batches_tracked") for key in loaded.missing_keys)
    return model


def assert_values(model, values):
    for name, value in values.items():
        assert_matches(model.state_dict()[name], value)


def rate_at(case, update):
    return case["lr"][update] if isinstance(case["lr"], list) else case["lr"]


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.05, "momentum": 0.9, **options})


def manual(**sections):
    """A config that turns on exactly the switches whose sections are given."""
    return {"boost": {"mode": "manual", **dict.fromkeys(sections, True)}, **sections}


def accumulating(window):
    return manual(grad_accumulation={"grad_accumulation_step": window})


def pinned(**choices):
    """A config for level "safe" in which nothing is left to autotuning."""
    return {kind.name: {"use": choices.get(kind.name, kind.choices[0])} for kind in AUTOTUNED}


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def in_processes(function, argument_lists):
    """Each call gets a new process of its own, and all run at once."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(argument_lists), context, max_tasks_per_child=1) as pool:
        futures = [pool.submit(function, *arguments) for arguments in argument_lists]
        return [future.result(timeout=600) for future in futures]


def on_two_ranks(function, folder):
    return on_ranks(function, 2, folder)


def on_ranks(function, count, folder):
    """`function(rank)` on gloo workers, over loopback. Returns their results."""
    # Forked from a server that has imported torch once, and has run nothing.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    with ProcessPoolExecutor(count, context, max_tasks_per_child=1) as pool:
        futures = [pool.submit(_worker, function, rank, count, folder) for rank in range(count)]
        for future in as_completed(futures, timeout=600):
            future.result()
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(count)]


def _worker(function, rank, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=count, rank=rank)
    try:
        torch.save(function(rank), folder / f"rank{rank}.pt")
        dist.barrier()
    finally:
        dist.destroy_process_group()


def error_of(function, *arguments, **options):
    """The message of what the call raises, in a form that a worker can return."""
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


def parameters_in(model):
    return {name: whole(p.detach()).clone() for name, p in model.named_parameters()}
