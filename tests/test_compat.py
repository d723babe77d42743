import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from networks import VECTOR_MODELS, Hybrid, mlp6, parameter_bag, small_resnet
from support import (
    accumulating,
    assert_matches,
    assert_same,
    assert_values,
    load_values,
    manual,
    on_two_ranks,
    rate_at,
    sgd,
    vectors,
    weights_of,
)
from torch import nn

from sooner import compat
from sooner.errors import SoonerWarning
from sooner.layers import CosineHead

GROUPS = vectors("freeze_groups")
FREEZER = compat.GradientFreeze(3, 0, 0.5, 8)


class WithLoss(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, y):
        return F.mse_loss(self.network(x), y)


def first_trained(model, groups):
    parameters = list(model.parameters())
    for group in groups:
        assert all(a is b for a, b in zip(group, parameters[-len(group) :], strict=True))
    return [len(parameters) - len(group) for group in groups]


def bag_of(names):
    model = parameter_bag({name: [0.0] for name in names})
    # Torch lists a module's own parameters before its children's; keep the vector's order.
    if [name for name, _ in model.named_parameters()] != names:
        model = parameter_bag({f"{index}.{name}": [0.0] for index, name in enumerate(names)})
    return model


@pytest.mark.parametrize("case", vectors("config")["cases"])
def test_config_vectors(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SoonerWarning)
        if "error" in case:
            with pytest.raises(ValueError, match="mode"):
                compat.AutoBoost(case["level"], case["config"])
            return
        boost = compat.AutoBoost(case["level"], case["config"])
    assert boost.boost_config == case["switches"]
    assert boost.settings == case["settings"]


@pytest.mark.parametrize("case", GROUPS["cases"])
def test_group_vectors(case):
    model = bag_of(GROUPS["models"][case["model"]])
    groups = FREEZER.split_parameters_groups(model, case["param_groups"])
    assert first_trained(model, groups) == case["first_trained_index"]


@pytest.mark.parametrize("case", GROUPS["upstream_only"])
def test_fewer_units_than_groups_warns_and_reduces(case):
    model = bag_of(GROUPS["models"][case["model"]])
    with pytest.warns(SoonerWarning, match="units"):
        starts = first_trained(model, FREEZER.split_parameters_groups(model, case["param_groups"]))
    assert 1 < len(set(starts)) == len(starts) < case["param_groups"]


def test_groups_are_formed_as_though_removed_norms_were_there():
    def names_by_depth(model):
        names = {p: name for name, p in model.named_parameters()}
        return [{names[p] for p in group} for group in FREEZER.split_parameters_groups(model, 5)]

    reduced = names_by_depth(compat.LessBN(small_resnet()))
    assert reduced == [names & reduced[0] for names in names_by_depth(small_resnet())]


def test_sequence_is_a_list():
    assert FREEZER.generate_freeze_index_sequence(3, 0, 0.5, 4) == [0, 0, 1, 2]


@pytest.mark.parametrize("case", vectors("freeze_training")["cases"], ids=lambda c: c["name"])
@pytest.mark.parametrize("entry", ["FreezeOpt", "freeze_cell"])
def test_training_vectors(case, entry):
    model = load_values(VECTOR_MODELS[case["model"]](), case["params"])
    groups = FREEZER.split_parameters_groups(model, case["param_groups"])
    assert first_trained(model, groups) == case["first_trained_index"]
    optimizer = compat.FreezeOpt(
        sgd(model, momentum=case["momentum"], weight_decay=case["weight_decay"]),
        groups,
        torch.tensor(case["depths"], dtype=torch.int32) if entry == "FreezeOpt" else None,
        optimizer_state="shared" if case["optimizer_state"] == "either" else "per_depth",
    )
    network = WithLoss(model)
    cells = compat.freeze_cell(False, network, optimizer) if entry == "freeze_cell" else None
    for update, step in enumerate(case["steps"]):
        optimizer.param_groups[0]["lr"] = rate_at(case, update)
        x, y = torch.tensor(step["x"]), torch.tensor(step["y"])
        if cells:
            loss = cells[case["depths"][update]](x, y)
        else:
            (loss := network(x, y)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_matches(loss, step["loss"])
        assert_values(model, step["params_after"])


def test_shared_state_vector():
    (case,) = vectors("freeze_shared_state")["cases"]
    model = parameter_bag(case["params"])
    inner = sgd(model, momentum=case["momentum"], weight_decay=case["weight_decay"])
    optimizer = compat.FreezeOpt(inner, FREEZER.split_parameters_groups(model, 3), case["depths"])
    for update, step in enumerate(case["steps"]):
        optimizer.param_groups[0]["lr"] = rate_at(case, update)
        for name, parameter in model.named_parameters():
            given = step["grads"].get(name)
            parameter.grad = torch.ones_like(parameter) if given is None else torch.tensor(given)
        optimizer.step()
        assert_values(model, step["params_after"])


@pytest.mark.parametrize("lars", [False, True])
def test_default_groups_take_turns_and_resume_from_a_copy(lars):
    model = parameter_bag({f"p{index}": [[1.0]] for index in range(20)})
    optimizer = compat.FreezeOpt(compat.LARS(sgd(model), model=model) if lars else sgd(model))
    moved = []
    for _ in range(12):
        model, optimizer = copy.deepcopy((model, optimizer))
        before = weights_of(model)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        moved.append(sum(not torch.equal(p, before[n]) for n, p in model.named_parameters()))
    assert moved == [20, 14, 8, 2, 0, 0, 0, 0, 0, 0, 20, 14]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (lambda opt, all_: (None,), TypeError),
        (lambda opt, all_: (opt, "groups"), TypeError),
        (lambda opt, all_: (opt, [all_[0]]), TypeError),
        (lambda opt, all_: (opt, [all_], "01"), TypeError),
        (lambda opt, all_: (opt, None, [0]), ValueError),
        (lambda opt, all_: (opt, [all_], [0.0]), ValueError),
        (lambda opt, all_: (opt, [all_], [1]), ValueError),
        (lambda opt, all_: (opt, [all_], [-1]), ValueError),
        (lambda opt, all_: (opt, [all_], []), ValueError),
        (lambda opt, all_: (opt, [all_], torch.tensor([0])), ValueError),
        (lambda opt, all_: (opt, [all_], torch.zeros(1, 1, dtype=torch.int32)), ValueError),
        (lambda opt, all_: (opt, [[nn.Parameter(torch.ones(1))]]), ValueError),
    ],
)
def test_freeze_opt_rejects(arguments, error):
    model = mlp6()
    with pytest.raises(error):
        compat.FreezeOpt(*arguments(sgd(model), list(model.parameters())))


def test_freeze_generate_spares_the_backward_pass():
    model = mlp6()
    network, optimizer = FREEZER.freeze_generate(model, sgd(model))
    assert network is model
    assert isinstance(optimizer, compat.FreezeOpt)
    counts = []
    for _ in range(5):
        network(torch.randn(4, 3)).sum().backward()
        counts.append(sum(p.grad is not None for p in model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    assert counts == [12, 12, 8, 4, 12]


def _cells_for(model, **options):
    _, optimizer = FREEZER.freeze_generate(model, sgd(model))
    return compat.freeze_cell(options.pop("reduce", False), WithLoss(model), optimizer, **options)


def _model_and_data():
    torch.manual_seed(0)
    return mlp6(), torch.randn(3, 8, 3), torch.randn(3, 8, 2)


def _whole_batches():
    model, xs, ys = _model_and_data()
    for cell, x, y in zip(_cells_for(model), xs, ys, strict=True):
        cell(x, y)
    return weights_of(model)


def test_freeze_cell_accumulates_at_the_depth_that_opened_the_window():
    model, xs, ys = _model_and_data()
    cells = _cells_for(model, use_grad_accumulation=True, max_accumulation_step=2)
    for depth, (x, y) in enumerate(zip(xs, ys, strict=True)):
        cells[depth](x[:4], y[:4])
        cells[0](x[4:], y[4:])
    torch.testing.assert_close(weights_of(model), _whole_batches())


def _reduce_on_ranks(rank):
    model, xs, ys = _model_and_data()
    for cell, x, y in zip(_cells_for(model, reduce=True), xs, ys, strict=True):
        cell(x.chunk(2)[rank], y.chunk(2)[rank])
    return weights_of(model)


def test_freeze_cell_reduces_over_workers(tmp_path):
    first, second = on_two_ranks(_reduce_on_ranks, tmp_path)
    assert_same(first, second)
    torch.testing.assert_close(first, _whole_batches())


def test_auto_boost_trains_at_o1_and_its_weights_load_for_evaluation():
    boost = compat.AutoBoost("O1")
    boost.set_param_groups(3)
    boost.set_freeze_type(0)
    boost.set_freeze_p(0.5)
    model, x = small_resnet(), torch.randn(4, 3, 8, 8)
    network, optimizer = boost.network_auto_process_train(model, sgd(model))
    assert boost.run.applied == ["less_bn", "fn_head", "grad_freeze", "centralization"]
    stem_trained = []
    for _ in range(4):
        network(x).square().sum().backward()
        stem_trained.append(network.conv1.weight.grad is not None)
        optimizer.step()
        optimizer.zero_grad()
    assert stem_trained == [True, True, False, False]
    fresh = boost.network_auto_process_eval(small_resnet().requires_grad_(False))
    fresh.load_state_dict(network.state_dict())
    assert_same(fresh.eval()(x), network.eval()(x))


def test_auto_boost_accumulates_at_o0():
    model, boost = mlp6(), compat.AutoBoost("O0", accumulating(5))
    boost.set_grad_accumulation_step(2)
    _, optimizer = boost.network_auto_process_train(model, sgd(model))
    for _ in range(4):
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
    assert boost.run.updates == 2


def test_rules_go_by_name_and_registration_order():
    model = compat.LessBN(Hybrid(), fn_flag=True)
    assert isinstance(model.attention.mlp[2], CosineHead)

    bag = parameter_bag({"w": [[0.0, 0.0]], "gamma": [[0.0, 0.0]]})
    boost = compat.AutoBoost("O0", manual(less_bn={"fn_flag": False}))
    with pytest.warns(SoonerWarning, match="no BatchNorm"):
        _, optimizer = boost.network_auto_process_train(bag, sgd(bag, lr=1.0))
    bag.w.grad, bag.gamma.grad = torch.tensor([[1.0, 3.0]]), torch.tensor([[1.0, 3.0]])
    optimizer.step()
    assert_values(bag, {"w": [[1.0, -1.0]], "gamma": [[-1.0, -3.0]]})


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("fn_flag", False, "no"),
        ("gc_flag", False, 0),
        ("param_groups", 4, 0),
        ("freeze_type", 0, 2),
        ("freeze_p", 0.25, 1.5),
        ("total_steps", 7, -1),
        ("device_number", 2, 0),
        ("grad_accumulation_step", 3, 2.5),
        ("gradient_split_groups", [5, 9], [-1]),
    ],
)
def test_setters_check_their_value_and_touch_one_object(key, good, bad):
    boost, other = compat.AutoBoost("O1"), compat.AutoBoost("O1")
    getattr(boost, f"set_{key}")(good)
    with pytest.raises(ValueError, match=key):
        getattr(boost, f"set_{key}")(bad)
    assert boost.settings == {**other.settings, key: good} != other.settings


def test_only_mindspores_levels_are_known():
    model = small_resnet()
    with pytest.raises(ValueError, match="Unknown level 'safe'"):
        compat.AutoBoost("safe")
    with pytest.warns(SoonerWarning, match="O2 runs as O1"):
        compat.AutoBoost("O2").network_auto_process_train(model, sgd(model))


def test_lars_takes_either_name_for_its_coefficient():
    model = mlp6()
    assert compat.LARS(sgd(model), 1e-5, 0.02, model=model).coefficient == 0.02
    with pytest.raises(ValueError, match="only one"):
        compat.LARS(sgd(model), hyperpara=0.02, coefficient=0.03, model=model)
