"""What fault tolerance does for CUDA and NCCL, mostly on stand-ins for them."""

import os
import sys
import types

import chaos
import pytest
import torch
import torch.distributed as dist
from torch import nn

from sooner import _torch_private as private
from sooner import ft
from sooner.errors import ConfigError
from sooner.ft.cluster import Cluster, is_device_error
from sooner.ft.launching import launcher
from sooner.ft.loop.replica import Replica, checksum


class Elsewhere(torch.Tensor):
    device = torch.device("cuda")


def test_the_checksum_does_not_depend_on_where_a_tensor_is():
    weights, steps = [torch.randn(n) for n in (5, 1 << 15)], [torch.tensor(7.0)] * 9
    moved = [step.as_subclass(Elsewhere) for step in steps]
    assert checksum([*weights, *moved]) == checksum([*weights, *steps])


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_a_fused_adam_heals_a_plain_one(device):
    models = [nn.Linear(3, 3, device=device) for _ in range(2)]
    optimizers = [torch.optim.Adam(m.parameters(), fused=m is models[0]) for m in models]
    models[0].weight.sum().backward()
    optimizers[0].step()
    optimizers[0].param_groups[0]["fused"] = None  # as a boosted run saves it
    donor, fresh = (Replica(*pair, {}) for pair in zip(models, optimizers, strict=True))
    state = donor.state()
    slots = state["optimizer"]["state"]
    slots[0] = {key: value.to("cpu", copy=True) for key, value in slots[0].items()}
    fresh.load(state)
    assert fresh.checksum() == donor.checksum()


def test_lack_of_memory_does_not_poison_a_process():
    assert is_device_error(RuntimeError("CUDA error: uncorrectable ECC error encountered"))
    assert is_device_error(RuntimeError("Triton Error [CUDA]: an illegal memory access"))
    assert is_device_error(RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"))
    assert not is_device_error(RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"))
    assert not is_device_error(RuntimeError("Triton Error [CUDA]: out of memory"))
    assert not is_device_error(RuntimeError("CUDA error: out of memory"))
    assert not is_device_error(torch.OutOfMemoryError("CUDA out of memory."))


def _after_cuda_was_counted(folder, port):
    chaos.become_worker(folder, 0, 1, port)
    assert not private.fork_has_broken_cuda()
    torch.cuda._is_in_bad_fork = lambda: True
    ft.launch(print)


@pytest.mark.skipif(sys.platform == "win32", reason="a keeper needs fork")
def test_a_fork_that_has_broken_cuda_is_explained(tmp_path):
    worker = chaos.quick_processes().Process(target=_after_cuda_was_counted, args=(tmp_path, 1))
    worker.start()
    worker.join(60)
    assert worker.exitcode == 1
    assert "Even torch.cuda.is_available()" in (tmp_path / "stderr-0").read_text()


def test_launch_keeps_nccl_from_ending_the_survivors(monkeypatch):
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "1"))
    monkeypatch.setattr(launcher, "_keep_in_place", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    ft.launch(print)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(ConfigError, match="CUDA was used before launch"):
        ft.launch(print)


@pytest.mark.parametrize("coalesces", [False, True])
def test_communicators_are_aborted_in_one_nccl_group(coalesces):
    calls, nccl = [], types.SimpleNamespace()
    group = types.SimpleNamespace(_get_backend=lambda _: nccl, abort=lambda: calls.append("abort"))
    start, end = (lambda *_: calls.append("start")), (lambda *_: calls.append("end"))
    if coalesces:
        group._start_coalescing, group._end_coalescing = start, end
    else:
        nccl._group_start, nccl._group_end = start, end
    private.abort_together([group, group])
    assert calls == ["start", "abort", "abort", "end"]
    assert {"_get_backend", "_start_coalescing", "_end_coalescing"} <= set(dir(dist.ProcessGroup))


def test_a_group_whose_backend_was_not_named_has_collectives(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        cluster = Cluster()
        cluster.size = 2
        assert cluster.collectives().gather(5) == [5]
    finally:
        dist.destroy_process_group()
