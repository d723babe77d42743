"""What matters on a GPU. `make gpu` runs these there, and elsewhere they run on the CPU."""

import copy
import gc
import signal
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from contract import RECIPES, TOTAL_STEPS, Loop, batch, use_cheap_compiler
from networks import Hybrid, bn_mlp
from scripted import wide_mlp
from support import DEVICE, assert_same, error_of, pinned, sgd, weights_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from waits import Waits

import sooner
from sooner import ft
from sooner import methods as m
from sooner._torch_private import has_cuda_graph_trees
from sooner._versions import cuda_matmul_precision, torch_is_at_least
from sooner.transforms import cuda_graphs, fused_optimizer
from sooner.transforms.tf32 import TF32

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="`make gpu` runs it on a CUDA device")
LEVELS = ("O0", "O1", "O2", "safe", "fast")
# They read each group's overflow flag, which rows the loss needs, and which rows have a label.
MAY_WAIT = {"loss_scale_group", "dead_rows", "solved_head"}


def waits_of(loop, steps=range(4, TOTAL_STEPS - 1)):
    """The last step is left out, at which a run may wind itself up."""
    batches = [batch(index) for index in range(TOTAL_STEPS)]
    loop.train(range(steps.start - 1))
    waits = Waits([*loop.model.state_dict().values(), *(t for pair in batches for t in pair)])
    with waits.watching():
        loop.step(*batches[0])
        waits.found.clear()
        for index in steps:
            assert not any(method.needs_times for method in loop.run._runtime.pipeline.listeners)
            if DEVICE == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                loop.step(*batches[index])
            finally:
                if DEVICE == "cuda":
                    torch.cuda.set_sync_debug_mode("default")
    return sorted(set(waits.found))


@pytest.mark.parametrize(
    "recipe", sorted(RECIPES.keys() - MAY_WAIT - {"compile", "cuda_graphs", "safe, autotuned"})
)
def test_nothing_waits_in_a_steady_step(recipe):
    is_long = recipe in ("fast", "everything", "averaging", "resizing", "progressive_freezing")
    assert waits_of(Loop(recipe), range(4, TOTAL_STEPS - 1 if is_long else 7)) == []


@pytest.mark.parametrize("level", ["safe", "fast"])
def test_nothing_waits_once_autotuning_has_settled(level):
    """In so short a run it settles at once, on the usual choices."""
    loop = Loop("none")
    loop.run = sooner.boost(loop.model, loop.optimizer, level, total_steps=20)
    assert waits_of(loop, range(10, 19)) == []


@pytest.mark.parametrize("recipe", sorted(MAY_WAIT))
def test_a_method_that_waits_is_found(recipe):
    if DEVICE == "cuda":
        assert "synchronizing" in error_of(waits_of, Loop(recipe), range(2, 4))
    else:
        assert waits_of(Loop(recipe), range(2, 4))


def test_nothing_waits_for_the_scalers_flag_and_an_overflow_is_no_update():
    loop = Loop("bfloat16, untimed", fused=True, scaler=torch.amp.GradScaler(DEVICE))
    assert waits_of(loop, range(2, 4)) == []
    before = copy.deepcopy(dict(loop.model.named_parameters()))
    loop.step(*batch(0), poison=torch.inf)
    assert_same(dict(loop.model.named_parameters()), before)
    assert (loop.run.updated, loop.run.updates) == (False, 4)
    loop.optimizer.load_state_dict(loop.optimizer.state_dict())
    assert (loop.train([0]).run.updated, loop.run.updates) == (True, 5)


class Failing(Hybrid):
    """It fails where its activations exist, as a batch that is too large does."""

    error = None

    def forward(self, x):
        output = super().forward(x)
        if self.error and len(x) > 4:
            raise self.error
        return output


@pytest.mark.filterwarnings("ignore:.*does nothing", "ignore:.*units to freeze")
@pytest.mark.parametrize("when", [0, 3])
@pytest.mark.parametrize("level", LEVELS)
def test_the_users_own_error_reaches_them_and_the_loop_goes_on(level, when):
    loop = Loop("none", model=Failing())
    example = {"example": batch(0)[0]} if level in ("O1", "O2") else {}
    loop.run = sooner.boost(loop.model, loop.optimizer, level, total_steps=20, **example)
    loop.train(range(when))
    loop.model.error = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        loop.step(*batch(0, size=8))
    assert caught.value is loop.model.error

    elsewhere = batch(0)[0].to("meta" if DEVICE == "cpu" else "cpu").double()
    with pytest.raises(RuntimeError) as plain:
        copy.deepcopy(loop.model)(elsewhere)
    with pytest.raises(RuntimeError) as boosted:
        loop.model(elsewhere)
    assert (boosted.type, str(boosted.value)) == (plain.type, str(plain.value))

    before = loop.model.stem.weight.clone()
    loop.train(range(when, 8))
    assert loop.run.updates == 8
    assert not loop.model.stem.weight.equal(before)
    assert "fail" not in loop.run.report()


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"compile"}))
def test_no_method_hides_an_error_in_the_first_pass(recipe):
    loop = Loop(recipe, model=Failing())
    loop.model.error = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(torch.OutOfMemoryError):
        loop.step(*batch(0, size=8))


@pytest.mark.parametrize("level", ["safe", "fast"])
def test_the_memory_of_a_failed_pass_is_free_for_the_next(level):
    seen = []

    class TooLarge(Hybrid):
        def forward(self, x):
            activation = self.stem(x)
            if len(x) > 4:
                seen.append(weakref.ref(activation))
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(x)

    model = TooLarge().to(DEVICE)
    sooner.boost(model, sgd(model), level, total_steps=100)
    gc.disable()  # a loop that halves its batch does not wait for a collection
    try:
        try:
            model(batch(0, size=8)[0])
        except torch.OutOfMemoryError:
            seen.append(lambda: None)
        assert len(seen) > 1
        assert all(reference() is None for reference in seen)
    finally:
        gc.enable()


def test_adams_counts_are_on_the_host_in_checkpoints_and_after_remove(monkeypatch):
    if DEVICE == "cpu":  # the two swap roles
        monkeypatch.setattr(fused_optimizer, "_CPU", torch.device("meta"))

    def places(state):
        return {entry["step"].device.type for entry in state.values() if "step" in entry}

    loop, host = Loop("fused_optimizer").train(range(2)), {fused_optimizer._CPU.type}
    assert places(loop.optimizer.state_dict()["state"]) == host
    assert places(loop.optimizer.state) == {DEVICE}
    loop.run.remove()
    assert places(loop.optimizer.state) == host


@pytest.mark.skipif(not torch_is_at_least("2.9"), reason='2.8 has no "ieee" to ask for')
@pytest.mark.parametrize("when", ["before", "later"])
def test_tf32_gives_way_to_a_user_who_asks_for_ieee(when, monkeypatch):
    class Anywhere(TF32):
        def obstacle(self, dry_run, trace):
            return super().obstacle(mock_gpu, trace)

    mock_gpu = type("DryRun", (), {"device": torch.device("cuda")})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    loop, matmul = Loop("none"), torch.backends.cuda.matmul
    loop.run = sooner.boost(loop.model, loop.optimizer, "O0", methods=[Anywhere("untimed")])
    if when == "later":
        assert loop.train([0]).run.applied == ["tf32"]
    matmul.fp32_precision = "ieee"
    assert loop.train([1]).run.applied == []
    assert "you have asked torch for full float32" in loop.run.report()
    loop.run.remove()
    assert cuda_matmul_precision() == "ieee"


@needs_cuda
@pytest.mark.parametrize("choice", [True, "untimed"])
def test_an_rnn_never_runs_in_float16(choice):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.rnn, self.after = wide_mlp(16, 32), nn.LSTM(32, 32), wide_mlp(32)

        def forward(self, x):
            return self.after(self.rnn(self.before(x))[0])

    model, seen = Recurrent().cuda(), []
    model.rnn.register_forward_hook(lambda module, args, output: seen.append(output[0].dtype))
    run = sooner.boost(model, sgd(model), config=pinned(bfloat16=choice))
    model(torch.randn(5, 4, 16, device="cuda")).sum().backward()
    assert (run.applied, seen[-1]) == (["bfloat16"], torch.float32)


def test_cuda_graphs_train_as_the_plain_loop_does(monkeypatch):
    if DEVICE == "cpu":
        use_cheap_compiler(monkeypatch.setattr)
        monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(cuda_graphs, "has_cuda_graph_trees", lambda device: False)
    batches = torch.randn(12, 2, 8, 3, device=DEVICE)

    def train(model, optimizer):
        outputs = []
        for index, (x, other) in enumerate(batches):
            outputs.append(model(x))
            second = model(other).mean() if index == 7 else 0
            (outputs[-1].square().mean() + second).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return outputs, weights_of(model)

    model = bn_mlp().to(DEVICE)
    plain, optimizer = copy.deepcopy(model), sgd(model)
    run = sooner.boost(model, optimizer, "O0", methods=[m.CudaGraphs("untimed")])
    expected = train(plain, sgd(plain))
    torch.testing.assert_close(train(model, optimizer), expected, atol=1e-4, rtol=1e-3)
    assert run.applied == ["cuda_graphs"]
    assert DEVICE == "cpu" or has_cuda_graph_trees(batches.device)


@pytest.mark.parametrize("recipe", ["safe, autotuned", "fast", "everything"])
def test_one_rank_of_ddp_learns(recipe, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo" if sys.platform == "linux" else "lo0")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        loop, (x, y) = Loop(recipe), batch(0, size=16)
        loop.forward = DistributedDataParallel(loop.model)
        before = F.cross_entropy(copy.deepcopy(loop.model)(x), y)
        for _ in range(16):
            loop.step(x, y)
        assert F.cross_entropy(copy.deepcopy(loop.model)(x), y) < before - 0.02
    finally:
        dist.destroy_process_group()


def test_a_job_with_fused_adam_resumes_where_it_stopped(tmp_path):
    data = TensorDataset(torch.randn(32, 16), torch.randn(32, 4))

    def train(folder, seed, stop_at=None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Dropout(), wide_mlp()).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters())
        sooner.boost(model, optimizer, config=pinned(fused_optimizer="fused"))
        job = ft.Job(model, optimizer, DataLoader(data, 8), dir=folder)
        for step in job.steps(8):
            with step:
                for x, y in step.batches:
                    F.mse_loss(job.model(x.to(DEVICE)), y.to(DEVICE)).backward()
                if step.index == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                step.commit()
        return weights_of(model)

    with pytest.raises(SystemExit):
        train(tmp_path / "stopped", 0, stop_at=3)
    assert_same(train(tmp_path / "stopped", 1), train(tmp_path / "whole", 0))
