"""What every method promises."""

import copy
import io
import re
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from contract import (
    IDLE,
    RECIPES,
    REPEATABLE,
    Loop,
    batch,
    make_optimizer,
    use_cheap_compiler,
)
from networks import Hybrid
from support import DEVICE, assert_same, in_processes, on_two_ranks, weights_of
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from sooner import methods
from sooner.methods.fewer_steps import muon

# Each stop is inside a window of two or of three, and before a frozen update.
STOPS, END = (5, 7), 12


@pytest.fixture(autouse=True)
def _cheap_compiler(monkeypatch):
    use_cheap_compiler(monkeypatch.setattr)
    torch.use_deterministic_algorithms(DEVICE == "cuda")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("recipe", REPEATABLE)
def test_recipe_applies_its_method_and_learns(recipe):
    loop = Loop(recipe)
    x, y = batch(0, size=16)
    before = F.cross_entropy(loop.model(x), y)
    for _ in range(24):
        loop.step(x, y)
    assert F.cross_entropy(loop.model(x), y) < before - 0.02
    name = recipe.partition(",")[0]
    if name in {getattr(getattr(methods, kind), "name", "") for kind in methods.__all__}:
        assert (name in loop.run.applied) == (name not in IDLE)


def _train_and_save(folder):
    use_cheap_compiler()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(DEVICE == "cuda")
    for index, recipe in enumerate(RECIPES):
        loop, saved = Loop(recipe, seed=3, schedule="after"), {}
        for start, stop in zip((0, *STOPS), (*STOPS, END), strict=True):
            loop.train(range(start, stop))
            parts = {"model": loop.model, "optimizer": loop.optimizer, "scheduler": loop.scheduler}
            saved[stop] = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
        torch.save({**saved, "applied": loop.run.applied}, folder / f"{index}.pt")


def _resume(folder):
    use_cheap_compiler()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(DEVICE == "cuda")
    for index, recipe in enumerate(RECIPES):
        results = {}
        for stop in STOPS:
            saved = torch.load(folder / f"{index}.pt", weights_only=True)[stop]
            loop = Loop(recipe, seed=99, schedule="after")  # the saved seed must win
            for name, state in saved.items():
                getattr(loop, name).load_state_dict(state)
            results[stop] = weights_of(loop.train(range(stop, END)).model)
        torch.save({**results, "applied": loop.run.applied}, folder / f"{index}-resumed.pt")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    in_processes(_train_and_save, [(folder,)])
    in_processes(_resume, [(folder,)])
    return folder


@pytest.mark.xdist_group("resume")
@pytest.mark.parametrize("recipe", RECIPES)
def test_resume_in_a_new_process_is_bit_identical(resumed, recipe):
    index = list(RECIPES).index(recipe)
    unbroken = torch.load(resumed / f"{index}.pt", weights_only=True)
    results = torch.load(resumed / f"{index}-resumed.pt", weights_only=True)
    assert results["applied"] == unbroken["applied"]
    for stop in STOPS:
        assert_same(results[stop], unbroken[END]["model"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("recipe", RECIPES)
def test_distributed_checkpoint_round_trip(recipe, tmp_path):
    def state_of(loop):
        return dict(
            zip(("model", "optim"), get_state_dict(loop.model, loop.optimizer), strict=True)
        )

    first = Loop(recipe)
    if recipe == "grad_freeze, per depth":  # it has no update at depth 0, whose state DCP demands
        state_of(first)
    dcp.save(state_of(first.train(range(7))), checkpoint_id=tmp_path)
    second = Loop(recipe)
    state = state_of(second)
    assert second.run.updates == 0
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
    )
    assert second.run.updates == first.run.updates
    for loop in (first, second):
        loop.train(range(7, END))
    assert_same(weights_of(second.model), weights_of(first.model))


@pytest.mark.parametrize("recipe", REPEATABLE)
def test_scheduler_built_before_or_after(recipe):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        before, after = (
            Loop(recipe, schedule=when).train(range(6)) for when in ("before", "after")
        )
    assert_same(weights_of(before.model), weights_of(after.model))
    reference = make_optimizer(RECIPES[recipe][1], Hybrid())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 20)
    for _ in range(after.run.updates):
        reference.step()
        schedule.step()
    assert after.optimizer.param_groups[0]["lr"] == reference.param_groups[0]["lr"]
    assert after.run.updates > 0


@pytest.mark.filterwarnings("ignore:.*chosen the optimizer's implementation yourself")
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("recipe", REPEATABLE)
def test_grad_scaler_changes_nothing_and_overflows_are_discarded(recipe, fused):
    reference = Loop(recipe, fused=fused).train(range(6))
    scaled = Loop(recipe, fused=fused, scaler=torch.amp.GradScaler(DEVICE, init_scale=1024.0))
    for index in range(6):
        if index in (0, 3):
            buffers = copy.deepcopy(dict(scaled.model.named_buffers()))
            scaled.step(*batch(100), poison=torch.inf)
            assert not scaled.run.updated
            scaled.model.load_state_dict(buffers, strict=False)
        scaled.train([index])
    assert scaled.run.updates == reference.run.updates
    assert_same(weights_of(scaled.model), weights_of(reference.model))


@pytest.mark.parametrize("recipe", REPEATABLE)
def test_closure_gives_the_same_weights_and_returns_the_loss(recipe):
    reference, loop = Loop(recipe).train(range(6)), Loop(recipe)
    for index in range(6):
        losses = []

        def closure(index=index, losses=losses):
            torch.manual_seed(index)
            x, y = batch(index)
            loop.optimizer.zero_grad(set_to_none=False)
            losses.append(F.cross_entropy(loop.model(x), y))
            losses[0].backward()
            return losses[0]

        returned = (
            loop.optimizer.step(closure) if index % 2 else loop.optimizer.step(closure=closure)
        )
        assert [returned] == losses
    assert_same(weights_of(loop.model), weights_of(reference.model))


@pytest.mark.parametrize("recipe", REPEATABLE)
def test_evaluation_and_copies_between_steps_change_nothing(recipe):
    reference, loop = Loop(recipe).train(range(8)), Loop(recipe)
    x, y = batch(50)
    for index in range(8):
        loop.train([index])
        updated = loop.run.updated
        clone = copy.deepcopy(loop.model)
        assert not any({"forward", "__getstate__"} & vars(m).keys() for m in clone.modules())
        loop.model.eval()
        with torch.no_grad():
            # These also act in evaluation, and sum in another order than the plain clone does.
            reorders = recipe == "onednn" or "channels_last" in loop.run.applied
            same = torch.testing.assert_close if reorders else assert_same
            same(loop.model(x), clone.eval()(x))
        loop.model(x)  # evaluation by someone who forgot no_grad
        loop.model.train()
        assert loop.run.updated == updated
        F.cross_entropy(clone.train()(x), y).backward()
        assert all(p.grad is not None for p in clone.parameters())
    assert_same(weights_of(loop.model), weights_of(reference.model))


@pytest.mark.parametrize("recipe", RECIPES)
def test_whole_model_pickles_without_the_runtime(recipe):
    loop, file = Loop(recipe).train(range(2)), io.BytesIO()
    torch.save(loop.model, file)
    assert b"sooner.runtime" not in file.getvalue()
    file.seek(0)
    x, _ = batch(0)
    assert_same(torch.load(file, weights_only=False).eval()(x), loop.model.eval()(x))


@pytest.mark.parametrize("recipe", RECIPES)
def test_remove_gives_back_plain_objects(recipe):
    loop = Loop(recipe).train(range(6))
    loop.model(batch(0)[0])  # leaves a frozen pass open
    loop.run.remove()
    loop.run.remove()
    assert loop.run.applied == []
    assert not any({"forward", "__getstate__"} & vars(m).keys() for m in loop.model.modules())
    assert "step" not in vars(loop.optimizer)
    assert all(p.requires_grad for p in loop.model.parameters())
    fresh = make_optimizer(RECIPES[recipe][1], Hybrid()).state_dict()["param_groups"][0]
    assert {**loop.optimizer.state_dict()["param_groups"][0], "params": 0} == {**fresh, "params": 0}

    plain = copy.copy(loop)
    plain.model, plain.optimizer = copy.deepcopy((loop.model, loop.optimizer))
    plain.forward = plain.model
    assert_same(weights_of(loop.train(range(3)).model), weights_of(plain.train(range(3)).model))


DDP_OPTIONS = {
    "default": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "find unused": {"find_unused_parameters": True},
    "static graph": {"static_graph": True},
}
DDP_CASES = [(recipe, "default") for recipe in RECIPES] + [
    (recipe, options)
    for recipe in ("everything", "grad_freeze, per depth")
    for options in list(DDP_OPTIONS)[1:]
]


def _same_on_any_batch_split():
    """Without batch statistics or dropout, two half batches equal one whole one."""
    torch.manual_seed(0)
    model = Hybrid()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.Dropout):
            module.eval()
    return model


def _keep_muon_in_float32(patch=setattr):
    """In bfloat16 it would blow the rounding of a split batch up to a few percent."""
    patch(muon, "has_native_bfloat16", lambda device: False)


def _train_on_ranks(rank):
    use_cheap_compiler()
    _keep_muon_in_float32()
    results = {}
    for recipe, options in DDP_CASES:
        loop = Loop(recipe, seed=rank, model=_same_on_any_batch_split())
        loop.forward = DistributedDataParallel(loop.model, **DDP_OPTIONS[options])
        torch.manual_seed(rank)
        for index in range(8):
            loop.step(*(part.chunk(2)[rank] for part in batch(index, size=8)))
        results[recipe, options] = weights_of(loop.model), loop.run.as_dict()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(_train_on_ranks, tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize(("recipe", "options"), DDP_CASES)
def test_two_ranks_stay_identical_and_match_one_process(ranks, recipe, options, monkeypatch):
    _keep_muon_in_float32(monkeypatch.setattr)
    (first, first_report), (second, second_report) = (rank[recipe, options] for rank in ranks)
    assert_same(first, second)
    assert first_report == second_report
    # Where a covariance lacks rank, rounding decides a part of SOAP's basis.
    if recipe not in REPEATABLE or recipe == "soap":
        return
    single = Loop(recipe, model=_same_on_any_batch_split())
    start = weights_of(single.model)
    for index in range(8):
        single.step(*batch(index, size=8))
    # The keys' bias has no true gradient, so Adam moves it by rounding noise alone.
    names = [
        name for name, _ in single.model.named_parameters() if not re.search("qkv.*bias", name)
    ]
    expected, actual = (
        torch.cat([(weights[name] - start[name]).flatten() for name in names])
        for weights in (weights_of(single.model), first)
    )
    tolerance = 0.05 if "bfloat16" in single.run.applied else 1e-3
    assert (actual - expected).norm() < tolerance * expected.norm()
