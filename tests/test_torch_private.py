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


def test_with_sturdy_backward():
    from torch._functorch import config

    with config.patch(donated_buffer=True):
        with private.with_sturdy_backward():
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


def test_a_modules_own_tables_and_its_replica():
    model = nn.Sequential(nn.BatchNorm1d(1))
    assert private.own_children(model) == {"0": model[0]}
    assert private.own_buffers(model[0])["running_var"] is model[0].running_var
    assert getattr(model, private.REPLICATE)()[0] is model[0]


def test_mps_generator(monkeypatch):
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator := torch.Generator())
    assert private.mps_generator() is generator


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


def test_backward_passes_are_told_apart():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append((private.in_backward(), private.backward_number())))
    for _ in range(2):
        (x * 2).backward()
    assert [is_inside for is_inside, _ in seen] == [True, True]
    assert len({-1, *(number for _, number in seen)}) == 3
    assert (private.in_backward(), private.backward_number()) == (False, -1)


def test_in_autograd_function():
    seen = []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.in_autograd_function())
            return x * 2

    Function.apply(torch.ones(1))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            seen.append(private.in_autograd_function())
    assert seen == [True, False, False]


def test_operators_name_their_library_and_their_form_with_a_generator():
    functions = (torch.ops.aten.mm.default, torch.ops.mkldnn._is_mkldnn_bf16_supported, torch.mm)
    assert list(map(private.library_of, functions)) == ["aten", "mkldnn", "aten"]
    assert (
        private.overload_with_generator(torch.ops.aten.randn.default)[0]
        is torch.ops.aten.randn.generator
    )
    assert private.overload_with_generator(torch.ops.aten.mm.default) is None


def test_the_tables_of_hooks_are_live_and_copies_go_without_the_users():
    layer = nn.utils.spectral_norm(nn.Linear(2, 2))
    tables, everywhere = private.hook_tables(layer), private.global_hook_tables()
    layer.register_forward_hook(print)
    layer.register_full_backward_hook(print)
    layer.register_full_backward_pre_hook(print)
    assert list(map(len, tables)) == [1, 1, 1, 1]
    kept = private.attributes_without_hooks(layer)
    assert (len(kept["_forward_pre_hooks"]), len(kept["_forward_hooks"])) == (1, 0)
    with nn.modules.module.register_module_forward_hook(print):
        assert any(everywhere)
    assert not any(everywhere)


def test_any_write_takes_the_mark_of_unchanged_memory_away():
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    for write in (lambda: tensor.data.add_(1), lambda: tensor[1:].zero_(), tensor.numpy):
        private.mark_unchanged(tensor)
        tensor.to(torch.bfloat16)
        assert private.is_unchanged(tensor)
        write()
        assert not private.is_unchanged(tensor)
    assert tensor.data_ptr() == address


def test_a_layer_runs_with_another_weight():
    layer, x = nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), torch.randn(1, 2, 5)
    expected = private.convolve(layer, x, weight := layer.weight * 2)
    private.own_parameters(layer)["weight"] = weight
    assert layer(x).equal(expected)
