"""FSDP2, on three ranks, so that most tensors are cut unevenly and some shards are empty."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from contract import RECIPES, TOTAL_STEPS, batch, make_optimizer
from networks import Hybrid
from support import assert_same, error_of, manual, on_ranks, parameters_in, pinned, sgd
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import sooner
from sooner import methods as m
from sooner import shards

_TOGETHER = {
    **manual(
        grad_freeze={"param_groups": 4, "freeze_p": 0.3},
        grad_accumulation={"grad_accumulation_step": 2},
    ),
    **pinned(channels_last=True, attention="matmul", fused_optimizer="foreach"),
    "centralization": {},
}
_NAMES = (
    "centralization",
    "grad_freeze",
    "grad_freeze, per depth",
    "grad_accumulation",
    "clip_norm",
)
_NAMES += ("muon", "muon, in AdamW", "resizing", "progressive_freezing", "norm_tuning", "LARS")
CASES = {
    **{name: RECIPES[name] for name in (*_NAMES, "fused_optimizer")},
    "together": (_TOGETHER, "lars"),
}
RESUMED = ("grad_freeze", "muon, in AdamW", "together")


def network():
    torch.manual_seed(0)
    model = Hybrid()
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm2d | nn.Dropout)
    return model


def sharded(**options):
    model = network()
    # BatchNorm takes no bfloat16 scales beside its float32 statistics.
    for name, module in list(model.named_modules()) if "mp_policy" in options else ():
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, nn.GroupNorm(1, module.num_features))
    for module in (*model.blocks, model.attention, model):
        # Over gloo, torch 2.8 sums the gradients that it is asked to average.
        fully_shard(module, **options).set_force_sum_reduction_for_comms(True)
    return model


def boosted(case, model, seed=0):
    what, kind = CASES[case]
    optimizer = make_optimizer(kind, model)
    arguments = {"level": "O0", "methods": what()} if callable(what) else {"config": what}
    sooner.boost(model, optimizer, seed=seed, total_steps=TOTAL_STEPS, **arguments)
    return model, optimizer


def train(model, optimizer, indices, rank=0, ranks=1):
    for index in indices:
        x, y = (part.chunk(ranks)[rank] for part in batch(index, size=12))
        if index == 2:
            with torch.no_grad():
                model(x)  # leaves the root gathered
        F.cross_entropy(model(x).float(), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return parameters_in(model)


def _state(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def _on_three_ranks(folder, rank):
    results = {}
    for case in CASES:
        model, optimizer = boosted(case, sharded(), seed=rank)
        torch.manual_seed(rank)
        train(model, optimizer, range(5), rank, 3)
        if case in RESUMED:
            dcp.save(_state(model, optimizer), checkpoint_id=folder / case)
        results[case] = train(model, optimizer, range(5, 8), rank, 3)
    for case in RESUMED:
        model, optimizer = boosted(case, sharded(), seed=99)
        dcp.load(state := _state(model, optimizer), checkpoint_id=folder / case)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        results[case, "resumed"] = train(model, optimizer, range(5, 8), rank, 3)

    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    for name, options in (("fast", {}), ("mixed", mixed), ("large", {})):
        if name == "large":
            shards._GATHERED_BYTES_ON_CPU = 0
        model = sharded(**options)
        optimizer = make_optimizer("adamw", model)
        methods = [m.Muon(), m.GradientFreezing(4, 0, 0.0), m.Bfloat16("untimed")]
        run = sooner.boost(model, optimizer, "fast", methods=methods, total_steps=TOTAL_STEPS)
        results[name] = train(model, optimizer, range(4), rank, 3)
        results[name, "report"] = " ".join(run.report().removeprefix(run.summary()).split())
    model = sharded()
    unfit = (m.LessBN(), m.FNHead(), m.AdaSum(), m.DimReduce(), m.LossScaleGroups(), m.Averaging())
    results["refusals"] = {
        method.name: error_of(sooner.boost, model, sgd(model), methods=[method])
        for method in (*unfit, m.Compile(True), m.Initialisation())
    }
    late = network()
    sooner.boost(late, sgd(late))
    results["late"] = error_of(fully_shard(late), batch(0)[0])
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    return on_ranks(functools.partial(_on_three_ranks, folder), 3, folder)


def assert_matches_one_process(case, actual):
    start, expected = parameters_in(network()), train(*boosted(case, network()), range(8))
    # The keys' bias has no true gradient, so Adam moves it by rounding noise alone.
    names = [name for name in start if name != "attention.qkv.bias"]
    error, change = (
        torch.cat([(weights[name] - expected[name]).flatten() for name in names]).norm()
        for weights in (actual, start)
    )
    assert error < 1e-3 * change


@pytest.mark.parametrize("case", CASES)
def test_shards_match_one_process_on_the_joined_batch(ranks, case):
    assert_matches_one_process(case, ranks[0][case])


@pytest.mark.parametrize("case", RESUMED)
def test_distributed_checkpoint_resumes_exactly(ranks, case):
    assert_same(ranks[0][case, "resumed"], ranks[0][case])


@pytest.mark.parametrize("name", ["fast", "mixed", "large"])
def test_the_checks_work_on_shards_and_all_ranks_choose_alike(ranks, name):
    report = ranks[0][name, "report"]
    assert all(rank[name, "report"] == report for rank in ranks)
    assert all(weight.isfinite().all() for weight in ranks[0][name].values())
    assert "applied muon" in report
    assert "skipped compile it cannot work under FSDP" in report
    assert "failed" not in report
    assert ("cannot be checked" in report) == (name == "large")
    assert ("applied bfloat16" in report) == (name == "fast")
    assert "applied channels_last" in report


def test_what_cannot_work_is_refused_by_name(ranks):
    for rank in ranks:
        for name, message in rank["refusals"].items():
            assert message.startswith(f"ConfigError: {name} cannot work under FSDP")
        assert "sharded after boost" in rank["late"]


def _on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def by_columns(parameter):
        return Shard(1) if parameter.dim() > 1 and parameter.shape[1] % 2 == 0 else None

    return {
        case: train(
            *boosted(case, sharded(mesh=mesh, shard_placement_fn=by_columns), rank),
            range(8),
            rank,
            4,
        )
        for case in ("together", "muon")
    }


def test_replicas_of_shards_that_are_cut_by_columns(tmp_path):
    first, *others = on_ranks(_on_a_mesh, 4, tmp_path)
    assert_same(others, [first] * 3)
    for case, weights in first.items():
        assert_matches_one_process(case, weights)
