"""Each private torch API that the library leans on still does what it is used for."""

import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.elastic.agent.server.api import _TERMINAL_STATE_SYNC_ID
from torch.distributed.elastic.utils.store import barrier
from torch.utils.checkpoint import checkpoint

from sooner import _torch_private as private


def test_active_ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda *_: seen.append(private.active_ddp()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(model)
        for network in (wrapper, model):
            network(torch.ones(2))
    finally:
        dist.destroy_process_group()
    assert seen == [wrapper, None]


def test_a_replaced_reduction_leaves_ddp_idle(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper, reduced = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), []
        assert private.own_reduction_of(wrapper) is None
        assert "_post_forward" not in vars(wrapper)
        wrapper.register_comm_hook(
            None, lambda _, bucket: reduced.append(1) or noop_hook(None, bucket)
        )
        assert "communication hook" in private.own_reduction_of(wrapper)
        undo = private.replace_reduction(wrapper, lambda output: True)
        wrapper(torch.ones(2)).sum().backward()
        assert not reduced
        undo()
        wrapper(torch.ones(2)).sum().backward()
        assert reduced
    finally:
        dist.destroy_process_group()


def test_the_keys_of_torchruns_rendezvous():
    store = dist.HashStore()
    store.set("torch.rendezvous.job.2/torchelastic/role_info/0", "")
    private.excuse_from_exit_barrier(store, "job", 1)
    round_store = dist.PrefixStore("torch.rendezvous.job.2", store)
    barrier(round_store, 2, _TERMINAL_STATE_SYNC_ID, barrier_timeout=1)


def test_after_backward():
    weight, seen = torch.ones(1, requires_grad=True), []
    output = weight * 2
    output.register_hook(lambda _: private.after_backward(lambda: seen.append(weight.grad.item())))
    output.backward()
    assert seen == [2]


def test_compiled_module():
    model = nn.Linear(2, 2)
    assert private.compiled_module(torch.compile(model, backend="eager")) is model
    assert private.compiled_module(model) is None


def test_without_donated_buffers():
    from torch._functorch import config

    with config.patch(donated_buffer=True):
        with private.without_donated_buffers():
            assert not config.donated_buffer
        assert config.donated_buffer


def test_in_autocast_block():
    with torch.autocast("cpu", enabled=False):
        assert private.in_autocast_block()
    assert not private.in_autocast_block()


def test_is_being_transformed():
    seen = []

    def function(x):
        seen.append(private.is_being_transformed())
        return x.sum()

    for call in (function, torch.func.grad(function), torch.vmap(function)):
        call(torch.ones(2))
    assert seen == [False, True, True]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        torch.jit.trace(function, torch.ones(2), check_trace=False)
        assert seen[3:] == [True]


def test_onednn_bfloat16_follows_the_instruction_set_limit():
    code = "from sooner._torch_private import *; print(onednn_runs_bfloat16())"
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == "False" or platform.machine() != "x86_64"


def test_is_batch_norm():
    assert all(private.is_batch_norm(kind(2)) for kind in (nn.BatchNorm1d, nn.SyncBatchNorm))
    assert not private.is_batch_norm(nn.InstanceNorm2d(2))


def test_running_loss():
    weight, seen = torch.ones(2, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(private.running_loss(threading.get_ident())))
    weight.sum().backward()
    torch.autograd.grad(weight.sum() * 2, weight)
    (weight * 3).backward(torch.ones(2))
    assert seen == [2, 4, None]


def test_pytree_children():
    children, rebuild = private.pytree_children({"a": (1, 2), "b": 3})
    assert children == [(1, 2), 3]
    assert rebuild([4, 5]) == {"a": 4, "b": 5}
    assert private.pytree_children(torch.ones(2)) is None


def test_local_batch_norm():
    x = torch.randn(4, 2)
    assert private.local_batch_norm(nn.SyncBatchNorm(2), x).equal(nn.BatchNorm1d(2)(x))


def test_is_compiled_module():
    wrapped, in_place = torch.compile(nn.Linear(2, 2)), nn.Linear(2, 2)
    in_place.compile()
    assert list(map(private.is_compiled_module, (wrapped, in_place, nn.ReLU()))) == [1, 1, 0]


def test_what_deferred_tensors_ask_of_others():
    """The rest of what they lean on shows in each test of test_deferred.py."""
    base = torch.zeros(2)
    view, before = base[:1], private.version_of(base)
    view.add_(1)
    assert private.base_of(view) is private.base_of(base) is base
    assert private.version_of(base) > before
    assert private.written_arguments(torch.ops.aten.add.out) == [(3, "out")]
    with torch.autocast("cpu"), private.without_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_is_in_backward_formula():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(private.is_in_backward_formula()))
    for create_graph in (False, True):
        torch.autograd.grad(weight * 2, weight, create_graph=create_graph)
    with torch.no_grad():
        assert [*seen, private.is_in_backward_formula()] == [True, False, False]


def test_is_joining(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        assert not private.is_joining(wrapper)
        with wrapper.join():
            assert private.is_joining(wrapper)
    finally:
        dist.destroy_process_group()


def test_noticing_new_hooks():
    layer, seen = nn.Linear(2, 2), []
    compiled = torch.compile(lambda x: layer(x), backend="eager")
    with private.noticing_new_hooks():
        compiled(torch.ones(2))
        layer.register_forward_hook(lambda *_: seen.append(1))
        compiled(torch.ones(2))
    assert seen == [1]


def test_node_numbers():
    first, seen = private.next_node_number(), []
    output = torch.ones(1, requires_grad=True) * 2
    output.grad_fn.register_prehook(lambda _: seen.append(private.running_node_number()))
    output.backward()
    assert (seen, private.running_node_number()) == ([first], None)


def test_has_cuda_graph_trees(monkeypatch):
    from torch._inductor import cudagraph_trees

    device = torch.device("cuda", 99)
    assert not private.has_cuda_graph_trees(device)
    monkeypatch.setattr(cudagraph_trees.get_container(99), "tree_manager", object())
    assert private.has_cuda_graph_trees(device)


def test_mps_generator(monkeypatch):
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator := torch.Generator())
    assert private.mps_generator() is generator


def test_shares_memory():
    tensor = torch.ones(3)
    assert not private.shares_memory(tensor)
    alias = tensor.data
    assert private.shares_memory(tensor)
    del alias
    assert not private.shares_memory(tensor)


def test_hooks_are_seen():
    layer, tensor = nn.Identity(), torch.ones(1, requires_grad=True)
    assert (private.count_forward_hooks(layer), private.has_gradient_hook(tensor)) == (0, False)
    layer.register_forward_hook(print)
    tensor.register_hook(print)
    assert (private.count_forward_hooks(layer), private.has_gradient_hook(tensor)) == (1, True)


def test_checkpoints_are_skipped_in_one_thread_and_block():
    def runs():
        calls, tensor = [], torch.ones(1, requires_grad=True)
        checkpoint(lambda x: calls.append(1) or x.sin(), tensor, use_reentrant=False).backward()
        return len(calls)

    with private.deciding_checkpoints(lambda: False), ThreadPoolExecutor(1) as other:
        assert (runs(), other.submit(runs).result()) == (1, 2)
    with private.deciding_checkpoints(lambda: True):
        assert runs() == 2
    assert runs() == 2
