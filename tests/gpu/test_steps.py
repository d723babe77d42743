"""A steady step waits for nothing, and a failed one reaches the user as itself."""

import copy
import gc
import sys
import weakref
from unittest import mock

import pytest
import simulated
import torch
import torch.distributed as dist
import torch.nn.functional as F
from contract import RECIPES, TOTAL_STEPS, Loop, batch
from networks import Hybrid
from support import DEVICE, assert_same, error_of
from torch.nn.parallel import DistributedDataParallel

import sooner
from sooner.autotune import tuner

LEVELS = ("O0", "O1", "O2", "safe", "fast")
# They read each group's overflow flag, which rows the loss needs, and which rows have a label.
MAY_WAIT = {"loss_scale_group", "dead_rows", "solved_head"}


@pytest.fixture(autouse=True)
def _no_timed_updates(monkeypatch):
    monkeypatch.setattr(tuner, "_TIMED_UPDATES", 0)


def train_without_waiting(loop, steps):
    batches = [batch(index) for index in steps]
    loop.train(range(steps.start))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch("torch.accelerator.synchronize", side_effect=AssertionError):
            for x, y in batches:
                loop.step(x, y)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - MAY_WAIT - {"compile", "cuda_graphs"}))
def test_nothing_waits_in_a_steady_step(recipe):
    is_long = recipe in ("fast", "everything", "averaging", "resizing", "progressive_freezing")
    # The last step is left out, at which a run may wind itself up.
    train_without_waiting(Loop(recipe), range(4, TOTAL_STEPS - 1 if is_long else 7))


@pytest.mark.parametrize("level", ["safe", "fast"])
def test_nothing_waits_once_autotuning_has_settled(level):
    loop = Loop("none")
    loop.run = sooner.boost(loop.model, loop.optimizer, level, total_steps=20)
    train_without_waiting(loop, range(14, 19))


def test_a_method_that_waits_is_found():
    assert "synchronizing" in error_of(train_without_waiting, Loop("solved_head"), range(2, 4))


def test_nothing_waits_for_the_scalers_flag_and_an_overflow_is_no_update():
    loop = Loop("bfloat16, untimed", fused=True, scaler=torch.amp.GradScaler(DEVICE))
    train_without_waiting(loop, range(2, 4))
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

    elsewhere = batch(0)[0].cpu()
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


@pytest.mark.filterwarnings("ignore:.*a dry run of the model failed")
@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"compile"}))
def test_no_method_hides_an_error_in_the_first_pass(recipe):
    loop = Loop(recipe, model=Failing())
    loop.model.error = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(torch.OutOfMemoryError):
        loop.step(*batch(0, size=8))
    assert "failed" not in loop.train(range(2)).run.report()


@pytest.mark.parametrize("when", [0, 5])
@pytest.mark.parametrize("level", ["safe", "fast"])
def test_the_memory_of_a_failed_pass_is_free_for_the_next(level, when):
    seen = []

    class TooLarge(Hybrid):
        def forward(self, x):
            activation = self.stem(x)
            if len(x) > 4:
                seen.append(weakref.ref(activation))
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(x)

    loop = Loop("none", model=(model := TooLarge()))
    loop.run = sooner.boost(model, loop.optimizer, level, total_steps=100)
    loop.train(range(when))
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


def test_adams_counts_are_on_the_host_in_checkpoints_and_after_remove():
    def places(state):
        return {entry["step"].device.type for entry in state.values() if "step" in entry}

    loop, host = Loop("fused_optimizer").train(range(2)), {"cpu"}
    assert places(loop.optimizer.state_dict()["state"]) == host
    assert places(loop.optimizer.state) == {DEVICE}
    loop.run.remove()
    assert places(loop.optimizer.state) == host


@pytest.mark.parametrize("level", ["safe", "fast"])
@pytest.mark.parametrize("when", [0, 1, 20])
def test_a_loop_that_runs_out_of_memory_goes_on_with_a_smaller_batch(simulation, level, when):
    loop, large = Loop("none"), batch(0, size=512)
    loop.run = sooner.boost(loop.model, loop.optimizer, level, total_steps=30)
    loop.train(range(when))
    simulation.shared.capacity = simulation.shared.allocated + (1 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        loop.step(*large)
    assert loop.train(range(4)).run.updates == when + 4
    assert "fused_optimizer" in loop.run.applied
    assert "fail" not in loop.run.report()


@pytest.mark.parametrize("recipe", ["safe, autotuned", "fast", "everything"])
def test_one_rank_of_ddp_learns(recipe, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo" if sys.platform == "linux" else "lo0")
    backend = "gloo" if simulated.KIND else "nccl"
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
