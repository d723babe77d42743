"""The user's objects and habits, under the runtime."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import subprocess
import sys
import weakref
from collections import namedtuple

import pytest
import torch
from contract import batch
from networks import Hybrid, mlp6, small_resnet
from support import accumulating, assert_same, manual, on_two_ranks, pinned, sgd, weights_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sooner
from sooner import methods as m
from sooner.errors import ConfigError, SoonerWarning
from sooner.hardware.switches import Switch
from sooner.transforms.base import Choice, Transform

OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


def train(model, optimizer, steps=4):
    for index in range(steps):

        def closure(index=index):
            optimizer.zero_grad()
            x, y = batch(index)
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)


def make(kind, model):
    if kind.__name__ == "Muon":
        return kind([p for p in model.parameters() if p.dim() == 2])
    return kind(model.parameters(), **({"max_iter": 2} if kind is torch.optim.LBFGS else {}))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_is_unchanged_by_the_idle_runtime(kind):
    model = small_resnet()
    reference = copy.deepcopy(model)
    optimizer = make(kind, model)
    run = sooner.boost(model, optimizer, "O0")
    assert (type(model), type(optimizer)) == (type(reference), kind)
    train(model, optimizer)
    train(reference, make(kind, reference))
    assert_same(weights_of(model), weights_of(reference))
    assert (run.updates, run.updated) == (4, True)


@pytest.mark.filterwarnings("ignore::sooner.errors.SoonerWarning")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_trains_at_safe_with_o1(kind):
    model = small_resnet()
    optimizer = make(kind, model)
    run = sooner.boost(model, optimizer, config=manual(less_bn={}, grad_freeze={}))
    before = model.fc.weight.clone()
    if kind.__name__ == "Muon":  # it takes matrices only, so it cannot train a multiplier
        assert "fn_head" not in run.applied
    train(model, optimizer)
    assert run.updates == 4
    assert not torch.equal(model.fc.weight, before)
    assert all(p.isfinite().all() for p in model.parameters())


def test_sparse_adam_with_a_warm_up_from_zero():
    model = nn.Embedding(8, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    run = sooner.boost(model, optimizer, methods=[m.Centralization()], clip_norm=1)
    before = model.weight.clone()
    for _ in range(2):
        model(torch.tensor([1, 1])).square().sum().backward()
        optimizer.step()
        scheduler.step()
    assert run.updates == 2
    assert (model.weight != before).any(1).nonzero().tolist() == [[1]]


def test_a_dropped_run_is_freed():
    model = mlp6()
    sooner.boost(model, sgd(model), config=pinned(bfloat16=True), example=torch.ones(2, 3))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_subclass_that_calls_its_parent_step_counts_once():
    class Subclass(torch.optim.SGD):
        def step(self, closure=None, *, note=None):
            self.note = note
            return super().step(closure)

    model = mlp6()
    sgd(model)  # makes torch wrap the parent's step too
    optimizer = Subclass(model.parameters(), lr=0.1)
    run = sooner.boost(model, optimizer, "O0", config=accumulating(2))
    for _ in range(4):
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step(note="kept")
    assert (run.updates, optimizer.note) == (2, "kept")


def test_a_step_without_gradients_is_no_update():
    model = mlp6()
    optimizer = sgd(model)
    run = sooner.boost(model, optimizer, "O0", config=accumulating(2))
    optimizer.step()
    assert (run.updates, run.updated, run.flush()) == (0, False, False)


Pair = namedtuple("Pair", "logits hidden")


@dataclasses.dataclass(frozen=True)
class Record:
    pair: Pair
    label: str


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), nn.Linear(4, 2)

    def forward(self, inputs, *, scale=1.0):
        hidden = self.conv(inputs["images"][0]) * scale
        logits = self.fc(hidden.mean((2, 3)))
        return {"record": Record(Pair(logits, hidden), "text"), "guess": [logits.argmax(1), None]}


@pytest.mark.parametrize("config", [None, pinned(bfloat16=True, channels_last=True)])
def test_nested_inputs_and_outputs_keep_their_types(config):
    model = Structured()
    sooner.boost(model, sgd(model), config=config)
    output = model({"images": (torch.randn(2, 3, 8, 8),)}, scale=2.0)
    logits, hidden = pair = output["record"].pair
    assert (type(pair), output["record"].label, output["guess"][1]) == (Pair, "text", None)
    assert (logits.dtype, hidden.dtype) == (torch.float32, torch.float32)
    assert output["guess"][0].dtype == torch.int64
    assert hidden.is_contiguous()
    logits.sum().backward()
    assert model.conv[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("form", ["tensor", "tuple", "dict"])
def test_an_example_lets_the_checks_run_inside_the_call(form):
    model, x = mlp6(), torch.randn(4, 3)
    example = {"tensor": x, "tuple": (x,), "dict": {"input": x}}[form]
    assert "pending" not in sooner.boost(model, sgd(model), example=example).report()


def test_forward_keeps_its_signature_and_the_model_exports():
    model, x = Hybrid(), batch(0)[0]
    signature = inspect.signature(model.forward)
    config = pinned(bfloat16=True, channels_last=True, attention="matmul")
    sooner.boost(model, sgd(model), config=config, example=x)
    assert inspect.signature(model.forward) == signature
    exported = torch.export.export(model.eval(), (x,)).module()
    torch.testing.assert_close(exported(x), model(x))


def test_a_model_that_is_trained_in_evaluation_mode_is_sped_up_from_its_second_step():
    model, seen = mlp6().eval(), []
    optimizer = sgd(model)
    sooner.boost(model, optimizer, config=pinned(bfloat16=True))
    model.fc0.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    dtypes = []
    for _ in range(3):
        model(torch.randn(4, 3)).sum().backward()
        dtypes.append(seen[-1])
        optimizer.step()
    assert dtypes == [torch.float32, torch.bfloat16, torch.bfloat16]


def test_a_loop_that_never_calls_the_model_is_told():
    model = nn.Linear(3, 2)
    optimizer = sgd(model)
    run = sooner.boost(model, optimizer)
    model.weight.sum().backward()
    optimizer.step()
    with pytest.warns(SoonerWarning, match="never called"):
        optimizer.step()
    assert "pending" not in run.report()


def test_lazy_layers():
    model = nn.Sequential(*(nn.LazyLinear(4) for _ in range(4)))
    optimizer = sgd(model)
    extra = [m.GradientFreezing(2), m.Centralization()]
    run = sooner.boost(model, optimizer, config=pinned(bfloat16=True), methods=extra)
    for _ in range(3):
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
    assert run.applied == ["grad_freeze", "centralization", "bfloat16"]


@pytest.mark.parametrize("order", ["boost first", "compile first", "in place"])
def test_a_users_own_compile_still_compiles_and_freezes(order):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, reference = small_resnet(), small_resnet()
    reference.load_state_dict(model.state_dict())
    optimizers = [sgd(model), sgd(reference)]
    compiled = torch.compile(model, backend=backend) if order == "compile first" else model
    for network, optimizer in zip((compiled, reference), optimizers, strict=True):
        freezing = m.GradientFreezing(2, 0, 0.5)
        sooner.boost(network, optimizer, "O0", methods=[freezing, m.ChannelsLast(True)])
    if order == "boost first":
        compiled = torch.compile(model, backend=backend)
    elif order == "in place":
        model.compile(backend=backend)
    train(compiled, optimizers[0])
    train(reference, optimizers[1])
    torch.testing.assert_close(weights_of(model), weights_of(reference))
    convolutions = [sum("conv2d" in str(n.target) for n in g.graph.nodes) for g in graphs]
    assert convolutions == [15, 15]  # the whole network, once for each depth


def test_fullgraph_works_unless_a_method_must_watch_the_forward_pass():
    torch.compiler.reset()
    model = small_resnet()
    optimizer = sgd(model)
    run = sooner.boost(model, optimizer, "O1", skip=["grad_freeze"], clip_norm=1)
    train(torch.compile(model, backend="eager", fullgraph=True), optimizer)
    assert run.updates == 4
    run.remove()
    sooner.boost(model, optimizer)
    with pytest.raises(Exception, match="without fullgraph=True"):
        train(torch.compile(model, backend="eager", fullgraph=True), optimizer)


def test_wrong_objects_are_refused():
    model, other = mlp6(), mlp6()
    optimizer = sgd(model)
    with pytest.raises(ConfigError, match="another model"):
        sooner.boost(model, sgd(other))
    with pytest.raises(TypeError, match="Optimizer, got Sequential"):
        sooner.boost(optimizer, model)
    (parallel := nn.DataParallel(model)).device_ids = [0, 1]
    with pytest.raises(ConfigError, match="DataParallel"):
        sooner.boost(parallel, optimizer)
    run = sooner.boost(model, optimizer, "O0", config=accumulating(2))
    with pytest.raises(ConfigError, match="optimizer is already boosted"):
        sooner.boost(model.fc0, optimizer)
    with pytest.raises(ConfigError, match="total_steps"):
        sooner.boost(model, sgd(model), "O0", methods=[m.Snapshots(".")])
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        run.attach(model)
    assert run.applied == ["grad_accumulation"]
    run.remove()
    assert sooner.boost(model, optimizer, "O0").applied == []


def test_one_list_of_methods_serves_several_runs():
    shared, models = [m.Accumulation(2)], [mlp6(), mlp6()]
    optimizers = [sgd(model) for model in models]
    runs = [
        sooner.boost(*pair, "O0", methods=shared) for pair in zip(models, optimizers, strict=True)
    ]
    for index in (0, 1, 0):
        models[index](torch.randn(4, 3)).sum().backward()
        optimizers[index].step()
    assert [run.updates for run in runs] == [1, 0]


def test_a_method_of_the_users_own_gets_its_events_in_order():
    class Recorder(m.Method):
        name, watches_forward = "recorder", True

    events = []
    order = ["set_up", "prepare", "before_forward", "after_forward"]
    order += ["gradients_ready", "before_update", "after_update"]
    for event in order:
        setattr(Recorder, event, lambda self, *_, event=event: events.append(event))
    model = small_resnet()
    optimizer = sgd(model)
    sooner.boost(model, optimizer, "O0", methods=[Recorder()])
    train(model, optimizer, 1)
    assert events == order


def _boost_wrapped_models(rank):
    outcomes = {}
    wrapper = DistributedDataParallel(small_resnet())
    optimizer = sgd(wrapper)
    with pytest.raises(ConfigError, match="Call boost first"):
        sooner.boost(wrapper, optimizer, "O1")
    run = sooner.boost(wrapper, optimizer, config=manual(grad_freeze={}), example=batch(0)[0])
    run.attach(wrapper)
    with pytest.raises(ValueError, match="another model"):
        run.attach(DistributedDataParallel(mlp6()))
    for index in range(6):
        with wrapper.no_sync():
            wrapper(batch(index + 10 * rank)[0]).square().mean().backward()
        wrapper(batch(index + 20 * rank)[0]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    early = small_resnet()
    early_run = sooner.boost(early, sgd(early))
    if rank == 0:
        early(batch(0)[0])  # a look at the output's shape, on one rank only
    DistributedDataParallel(early)(batch(0)[0]).sum().backward()
    outcomes["early report"] = early_run.report()

    outcomes["parameters"] = [p.detach() for p in wrapper.parameters()]
    outcomes["report"] = run.report().removeprefix(run.summary())
    return outcomes


def test_boost_takes_a_ddp_model_unless_it_needs_surgery(tmp_path):
    first, second = on_two_ranks(_boost_wrapped_models, tmp_path)
    assert_same(first["parameters"], second["parameters"])
    assert first["report"] == second["report"]
    assert first["early report"] == second["early report"]
    assert "6 updates" in first["report"]


def test_import_loads_nothing_optional():
    code = (
        "import sys, sooner; sooner.boost, sooner.compat; "
        "print({'matplotlib', 'mlxtend', 'PIL', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_model_that_is_dropped_before_its_step_leaves_no_switch_on():
    switch, model = Switch(contextlib.nullcontext), nn.Linear(2, 2)

    class Holder(Transform):
        name = "holder"

        def choose(self, profile):
            return Choice(True)

        def apply(self, choice):
            self.hold_in_updates(switch)

    sooner.boost(model, optimizer := sgd(model), "O0", methods=[Holder(True)])
    model(torch.ones(2))
    assert switch.is_held
    del model, optimizer
    gc.collect()
    assert not switch.is_held
