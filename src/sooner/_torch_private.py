"""Every use of a private torch API. tests/test_torch_private.py checks each one."""

import functools
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import DataLoader

from sooner._versions import (
    abandon_fsdp_pass,
    checkpoint_generator,
    fsdp_parameter_groups,
    groups_held_by,
    root_mesh,
)

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARIES_WITH_HOOKS = ("torch.nn.", "torch.ao.", "transformers.", "peft.")
# The method by which `DataParallel` makes a shallow copy of each module for each device.
REPLICATE = "_replicate_for_data_parallel"
_BACKWARD_CALLS = {
    torch.autograd.backward.__code__: "tensors",
    torch.autograd.grad.__code__: "outputs",
}


def active_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward pass is running."""
    wrapper: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return wrapper


class _PostForward:
    """Stands in for one DDP wrapper's `_post_forward`. Copies and pickles get the original."""

    def __init__(self, ddp: DistributedDataParallel, takes_over: Callable[[Any], bool]) -> None:
        self.ddp, self.takes_over = ddp, takes_over
        self.eagerly = torch.compiler.disable(self.run)

    def __call__(self, output: Any) -> Any:
        return self.eagerly(output)

    def run(self, output: Any) -> Any:
        ddp = self.ddp
        syncs_buffers = ddp._check_sync_bufs_post_fwd()
        if not self.takes_over(output):
            return type(ddp)._post_forward(ddp, output)
        if syncs_buffers:
            ddp._sync_buffers()
        return output

    def __reduce__(self) -> Any:
        return getattr, (self.ddp, "_post_forward")


def replace_reduction(
    ddp: DistributedDataParallel, takes_over: Callable[[Any], bool]
) -> Callable[[], object]:
    """DDP leaves the gradients of a pass alone if `takes_over(output)`. Returns what undoes it."""
    vars(ddp)["_post_forward"] = _PostForward(ddp, takes_over)
    return lambda: vars(ddp).pop("_post_forward", None)


def own_reduction_of(ddp: DistributedDataParallel) -> str | None:
    """Why this wrapper's averaging is not the plain one, if it is not."""
    if ddp._comm_hooks or ddp.mixed_precision is not None:
        return "DDP has a communication hook"
    if is_joining(ddp):
        return "DDP runs in a Join block"
    if ddp._use_python_reducer or ddp._delay_all_reduce_params:
        return "DDP does not use its usual reducer"
    return None


def is_joining(ddp: DistributedDataParallel) -> bool:
    """True in a `Join` block, where ranks may run out of batches at different steps."""
    return bool(ddp._join_config.enable)


def running_loss(thread: int) -> torch.Tensor | None:
    """From a gradient hook: the one number on which `thread` has called `backward`, if it has."""
    # On a GPU, hooks run in a thread of autograd's own.
    is_own = thread == threading.get_ident()
    frame = sys._getframe() if is_own else sys._current_frames().get(thread)
    while frame is not None and frame.f_code not in _BACKWARD_CALLS:
        frame = frame.f_back
    roots = () if frame is None else frame.f_locals[_BACKWARD_CALLS[frame.f_code]]
    loss = roots[0] if isinstance(roots, tuple | list) and len(roots) == 1 else roots
    return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None


def pytree_children(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """One level of a pytree, and the function that puts it together. None for a leaf."""
    children, spec = _pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    return None if spec.is_leaf() else (children, spec.unflatten)


def local_batch_norm(module: Any, input: torch.Tensor) -> torch.Tensor:
    """The forward pass of a `SyncBatchNorm`, with this rank's statistics alone."""
    return nn.modules.batchnorm._BatchNorm.forward(module, input)


def after_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook: run `callback` when the present backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def fsdp_compute_dtype(module: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = module._get_fsdp_state()._mp_policy.param_dtype
    return dtype


def _fsdp_mesh_infos(modules: list[Any]) -> list[Any]:
    groups = [group for m in modules for group in fsdp_parameter_groups(m._get_fsdp_state())]
    infos = (info for g in groups for info in (g.mesh_info, g.post_forward_mesh_info))
    return [info for info in infos if info is not None]


def release_fsdp_groups(modules: list[Any]) -> None:
    """Abandons the present pass, and drops FSDP2's references to its process groups."""
    for module in modules:
        state = module._get_fsdp_state()
        if state._is_root:
            abandon_fsdp_pass(module)
        # Gradients that were not reduced yet would be added to the next pass's.
        for parameter in (p for group in fsdp_parameter_groups(state) for p in group.fsdp_params):
            if "unsharded_accumulated_grad" in vars(parameter):  # torch 2.16 derives it
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    for info in _fsdp_mesh_infos(modules):
        groups_held_by(root_mesh(info.mesh)).clear()
        vars(info).update({name: None for name in vars(info) if name.endswith("process_group")})


def reconnect_fsdp(modules: list[Any]) -> None:
    """Under a new default group, a mesh like the old one makes groups with the old names."""
    infos = _fsdp_mesh_infos(modules)
    root = root_mesh(infos[0].mesh)
    twin = type(root)(root.device_type, root.mesh, mesh_dim_names=root.mesh_dim_names)
    groups_held_by(root).update(groups_held_by(twin))
    groups_held_by(twin).clear()
    for info in infos:
        info.__post_init__()


def all_process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def abort_together(groups: list[Any]) -> None:
    """Aborts of NCCL communicators can block each other, unless NCCL gets them as one group.

    Torch's `_abort_process_group` does the same, but then forgets the default group.
    """
    device = torch.device("cuda")
    nccl = groups[0]._get_backend(device)
    if hasattr(nccl, "_group_start"):
        start, end = nccl._group_start, nccl._group_end
    else:  # torch 2.16
        start = functools.partial(groups[0]._start_coalescing, device)
        end = functools.partial(groups[0]._end_coalescing, device)
    start()
    for group in reversed(groups):
        group.abort()
    end()


def fork_has_broken_cuda() -> bool:
    """True in a forked process whose parent had so much as counted the devices through CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def _rendezvous_round(store: Any, run_id: str) -> int:
    """The latest in which torchrun has assigned ranks. A round can fail before it gets there."""
    latest = number = 0
    while number < latest + 20:
        if store.check([f"torch.rendezvous.{run_id}.{number}/torchelastic/role_info/0"]):
            latest = number
        number += 1
    return latest


def publish_address_for_next_rounds(store: Any, run_id: str) -> None:
    """torchrun's first node publishes it only in its first round, and a later node waits for it."""
    latest = _rendezvous_round(store, run_id)
    for number in range(latest + 1, latest + 4):
        for key in ("MASTER_ADDR", "MASTER_PORT"):
            store.compare_set(f"torch.rendezvous.{run_id}.{number}/{key}", "", os.environ[key])


def excuse_from_exit_barrier(store: Any, run_id: str, nodes: int) -> None:
    """At its end, torchrun would wait five minutes for the nodes that were lost."""
    prefix = f"torch.rendezvous.{run_id}.{_rendezvous_round(store, run_id)}"
    store.add(f"{prefix}/torchelastic/agent/terminal_state/num_members", nodes)


def forget_failed_group() -> None:
    """Groups are named by a count, which a failed `init_process_group` leaves raised."""
    dist.distributed_c10d._world.group_count = 0


class LoaderIterator:
    """The inside of a `DataLoader`'s iterator, which it does not keep alive."""

    def __init__(self, iterator: Any) -> None:
        self._iterator: Any = weakref.proxy(iterator)
        self._next_data = type(iterator)._next_data
        self.dataset, self.collate = iterator._dataset, iterator._collate_fn
        self.sampler, self.is_batched = iterator._index_sampler, iterator._auto_collation
        self.indices: Iterator[Any] = iterator._sampler_iter
        self.seed: int = iterator._base_seed

    @property
    def delivered(self) -> int:
        return batches_drawn(self._iterator)

    @property
    def is_routed(self) -> bool:
        return "_next_data" in self._iterator.__dict__

    def route(self, source: Callable[[], Any] | None) -> None:
        """From now on its batches come from `source`, or with None from itself."""
        self._iterator.__dict__.pop("_next_data", None)
        if source is not None:
            self._iterator._next_data = source

    def next_of_its_own(self) -> Any:
        return self._next_data(self._iterator)

    def fetch(self, indices: Any) -> Any:
        """For an iterator without workers."""
        return self._iterator._dataset_fetcher.fetch(indices)

    def pinned(self, batch: Any) -> Any:
        """In pinned memory, if the loader asks for that."""
        is_asked = self._iterator._pin_memory
        return torch.utils.data._utils.pin_memory.pin_memory(batch) if is_asked else batch


class _IteratorSource:
    """Stands in for one loader's `_get_iterator`. Deep copies and pickles get the original."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = weakref.ref(loader)
        self.watchers: list[Callable[[Any], None]] = []

    def __call__(self) -> Any:
        # A shallow copy of the loader shares this object, and must get an iterator of its own.
        caller = sys._getframe(1).f_locals.get("self")
        loader: Any = caller if isinstance(caller, DataLoader) else self.loader()
        iterator = type(loader)._get_iterator(loader)
        for watcher in list(self.watchers) if loader is self.loader() else ():
            watcher(iterator)
        return iterator

    def __reduce__(self) -> Any:
        return getattr, (self.loader(), "_get_iterator")


def watch_iterators(loader: DataLoader[Any], watcher: Callable[[Any], None]) -> Callable[[], None]:
    """`watcher` gets each iterator that the loader makes. Returns what undoes it."""
    source = vars(loader).get("_get_iterator")
    if not isinstance(source, _IteratorSource) or source.loader() is not loader:
        source = vars(loader)["_get_iterator"] = _IteratorSource(loader)
    source.watchers.append(watcher)

    def undo() -> None:
        source.watchers.remove(watcher)
        if not source.watchers and (owner := source.loader()) is not None:
            vars(owner).pop("_get_iterator", None)

    return undo


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """The one that a loader with persistent workers uses for every epoch."""
    return loader._iterator


def batches_drawn(iterator: Any) -> int:
    return int(iterator._num_yielded)


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is not DataLoader._get_iterator


def unwatched_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, past whatever has wrapped `__iter__`."""
    return loader._get_iterator()


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper that `torch.compile` returned."""
    return dict(module.named_children()).get("_orig_mod")


def without_compiler(module: nn.Module) -> nn.Module:
    inner = compiled_module(module)
    return module if inner is None else inner


def with_sturdy_backward() -> AbstractContextManager[Any]:
    """Compile the backward pass at once, where a failure is caught, and let it run twice."""
    from torch._functorch import config

    wanted = {"donated_buffer": False, "force_non_lazy_backward_lowering": True}
    known = {name: value for name, value in wanted.items() if hasattr(config, name)}  # not in 2.8
    patch: AbstractContextManager[Any] = config.patch(known)
    return patch


def noticing_new_hooks() -> AbstractContextManager[Any]:
    """By default, compiled code silently leaves out a module's hook that is added later."""
    from torch._dynamo import config

    patch: AbstractContextManager[Any] = config.patch(skip_nnmodule_hook_guards=False)
    return patch


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread creates."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def in_autocast_block() -> bool:
    """True inside any `torch.autocast` block, also one with `enabled=False`."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def is_being_transformed() -> bool:
    """True under `torch.func.vmap`, `torch.func.grad` and their kin, and `torch.jit.trace`."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def onednn_runs_bfloat16() -> bool:
    """Unlike the processor's flags, this honours `ONEDNN_MAX_CPU_ISA`."""
    return torch.backends.mkldnn.is_available() and bool(
        torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def is_compiled_module(module: nn.Module) -> bool:
    """By `torch.compile`, by its own method `compile`, or as TorchScript."""
    is_in_place = module._compiled_call_impl is not None
    is_wrapper = without_compiler(module) is not module
    return is_in_place or is_wrapper or isinstance(module, torch.jit.ScriptModule)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but it imports Dynamo only at the first call."""
    from torch._compile import _disable_dynamo

    return _disable_dynamo(function)


def backward_number() -> int:
    """Each backward pass has its own. -1 outside of one."""
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def without_torch_function() -> AbstractContextManager[Any]:
    """Neither modes nor subclasses see the calls in this block."""
    return torch._C.DisableTorchFunction()


def without_autocast() -> AbstractContextManager[Any]:
    """On every type of device."""
    guard: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


def in_autograd_function() -> bool:
    """True inside the `forward` of an `autograd.Function`, which turns forward mode off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def library_of(function: Any) -> str:
    """The namespace of an operator from `torch.ops`, and "aten" for any other function."""
    function = getattr(function, "overloadpacket", function)
    is_operator = isinstance(function, torch._ops.OpOverloadPacket)
    return str(function._qualified_op_name).partition("::")[0] if is_operator else "aten"


@functools.cache
def overload_with_generator(operator: Any) -> tuple[Any, int] | None:
    """The form of an ATen operator that takes a generator, and that argument's place."""

    def names_in(overload: Any) -> list[str]:
        return [argument.name for argument in overload._schema.arguments]

    def others_in(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "generator"]

    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        if "generator" in names_in(overload) and others_in(overload) == others_in(operator):
            return overload, names_in(overload).index("generator")
    return None


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The live tables of its forward and backward hooks."""
    return [getattr(module, name) for name in _HOOK_TABLES]


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]


def attributes_without_hooks(module: nn.Module) -> dict[str, Any]:
    """Those hooks stay that are part of a library's layer, such as the one of `weight_norm`."""
    attributes = {**vars(module), "_compiled_call_impl": None}
    for name in _HOOK_TABLES:
        hooks = getattr(module, name).items()
        attributes[name] = OrderedDict(
            (key, hook)
            for key, hook in hooks
            if (getattr(hook, "__module__", None) or "").startswith(_LIBRARIES_WITH_HOOKS)
        )
    return attributes


def mark_unchanged(tensor: torch.Tensor) -> torch.Tensor:
    """Makes its memory copy-on-write. A copy is made only if the returned clone is still held."""
    return torch._lazy_clone(tensor)


def is_unchanged(tensor: torch.Tensor) -> bool:
    """Whether nothing has asked to write to its memory since `mark_unchanged`, `.data` included."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def convolve(layer: Any, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The forward pass of a convolution layer, with another weight."""
    output: torch.Tensor = layer._conv_forward(input, weight, layer.bias)
    return output


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, in which any tensor can stand in for a parameter."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


@contextmanager
def deciding_checkpoints(is_kept: Callable[[], bool]) -> Iterator[None]:
    """In this thread, `checkpoint` merely calls its function unless `is_kept()`.

    It is not asked about reentrant checkpoints, nor about those with a `context_fn`.
    """
    (name, context_fn_in), members = checkpoint_generator(), vars(checkpoint)
    original, threads = members[name], {threading.get_ident()}

    def generator(*args: Any, **kwargs: Any) -> Any:
        context_fn = context_fn_in(args, kwargs)
        is_ours = threading.get_ident() in threads and context_fn is checkpoint.noop_context_fn
        if is_ours and not is_kept():
            return (nothing for nothing in [None])
        return original(*args, **kwargs)

    members[name] = generator
    try:
        yield
    finally:
        threads.clear()  # another thread may put this wrapper back
        members[name] = original


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operator's arguments by name, in order and with their defaults."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(operator._schema.arguments)
    }


def unhooked_state(module: nn.Module) -> dict[str, Any]:
    """The attributes that a copy would get, without the hooks that run when it is called."""
    return dict(module.__getstate__()) | {name: OrderedDict() for name in _HOOK_TABLES}


def has_saved_tensor_hooks() -> bool:
    """True inside an activation checkpoint, among others."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def output_shape(node: Any, index: int) -> tuple[int, ...]:
    """The shape of a tensor that an autograd node has made."""
    return tuple(node._input_metadata[index].shape)


def count_views(tensor: torch.Tensor) -> int:
    """The tensors that have its memory, itself included."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # the Python object counts too


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Apart from sooner's own."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables = (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    homes = [getattr(hook, "__module__", None) or "" for table in tables for hook in table.values()]
    return not all(home.startswith("sooner.") for home in homes)


def is_batched(gradient: torch.Tensor) -> bool:
    """As under `is_grads_batched`, or a Jacobian with `vectorize`."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(gradient)) or is_being_transformed()


def wrapper_tensor(kind: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass with the shape, strides and type of `like`, and no memory.

    Native code that reaches for the memory gets an error, where it would crash.
    """
    geometry, dtype = (like.shape, like.stride(), 0), like.dtype
    tensor = torch.Tensor._make_wrapper_subclass(kind, *geometry, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def without_subclass_torch_function() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def compiled_call_of(module: nn.Module) -> str | None:
    """The attribute that is called in its place, after `module.compile()`."""
    return None if module._compiled_call_impl is None else "_compiled_call_impl"


@functools.cache
def before_setting_data(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """`plain.data = subclass` asks the subclass nothing, and takes a storage that has no memory.

    Its one operator is a check of types. Only subclasses and modes have the key used here.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        callback(tensor, data)
        with without_torch_function():
            return operator.decompose(tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, check, "PythonTLSSnapshot")
    return library
