import copy

import pytest
import torch
from networks import Hybrid, densenet, mobilenet, named, small_resnet
from support import assert_matches, assert_same, load_values, manual, sgd, vectors, weights_of
from torch import nn

import sooner
from sooner import compat
from sooner.demo.resnet import BasicBlock, Bottleneck, ResNet
from sooner.errors import ConfigError, SoonerWarning
from sooner.functional import cosine_logits
from sooner.layers import CosineHead, RemovedNorm
from sooner.methods import FNHead, LessBN

VECTORS = vectors("less_bn")


def build(case, width=4, classes=5):
    kind = case["architecture"]
    if kind == "mobilenet_v2":
        return mobilenet(case["expansion_width_repeats_stride"])
    if kind == "densenet":
        return densenet(case["blocks"])
    block = BasicBlock if kind == "resnet_basic" else Bottleneck
    large = case.get("stem_pool", False)
    return ResNet(case["blocks"], block, width=width, classes=classes, large_images=large)


def names_of(model, kind):
    return {name for name, module in model.named_modules() if isinstance(module, kind)}


def convert(model, **arguments):
    return sooner.boost(model, sgd(model), "O0", methods=[LessBN()], **arguments)


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["architecture"])
@pytest.mark.parametrize("entry", [convert, compat.LessBN])
def test_removed_and_kept_vectors(case, entry):
    model = build(case)
    entry(model)
    assert names_of(model, RemovedNorm) == set(case["removed"])
    assert names_of(model, nn.BatchNorm2d) == set(case["kept"])
    modules = list(model.modules())
    assert list(compat.LessBN(model).modules()) == modules


@pytest.mark.parametrize("case", VECTORS["forward"], ids=lambda case: case["architecture"])
def test_forward_vectors(case):
    values = {name: torch.tensor(value) for name, value in case["params"].items()}
    model = build(case)
    for name, value in values.items():  # the widths follow from the values
        owner, _, leaf = name.rpartition(".")
        getattr(model.get_submodule(owner), leaf).data = value
    compat.LessBN(load_values(model, case["params"]), case["fn_flag"])
    x = torch.tensor(case["x"])
    assert_matches(model.eval()(x), case["y_eval"])
    assert_matches(model.train()(x), case["y_train"])


@pytest.mark.parametrize("case", vectors("fn_head")["cases"], ids=lambda case: case["name"])
def test_fn_head_vectors(case):
    inputs = {k: torch.tensor(case[k], requires_grad=True) for k in ("x", "weight", "multiplier")}
    y = cosine_logits(*inputs.values())
    assert_matches(y, case["y"])
    y.backward(torch.tensor(case["grad_output"]))
    for name, tensor in inputs.items():
        assert tensor.grad.isfinite().all()
        if f"grad_{name}" in case:
            assert_matches(tensor.grad, case[f"grad_{name}"])


def test_fn_head_has_the_true_derivative_below_its_floor():
    x, weight = (scale * torch.randn(3, 4, dtype=torch.float64) for scale in (1e-3, 1.0))
    inputs = [t.requires_grad_() for t in (x, weight, torch.ones(1, dtype=torch.float64))]
    assert torch.autograd.gradcheck(cosine_logits, inputs, eps=1e-8)


@pytest.mark.parametrize(
    ("name", "removed", "total"),
    [
        ("resnet18", 11, 20),
        ("resnet50", 36, 53),
        ("resnext50_32x4d", 36, 53),
        ("mobilenet_v2", 16, 52),
        ("densenet121", 57, 121),
    ],
)
def test_torchvision_models(torchvision, name, removed, total):
    run = convert(getattr(torchvision.models, name)())
    assert f"removed {removed} of {total}" in run.report()


@pytest.mark.parametrize(
    ("name", "removed", "total"),
    [
        ("resnet18d", 11, 22),
        ("seresnet18", 11, 20),
        ("mobilenetv2_050", 16, 52),
        ("efficientnet_b0", 15, 49),
        ("regnety_002", 30, 44),
    ],
)
def test_timm_models(timm, name, removed, total):
    assert f"removed {removed} of {total}" in convert(timm.create_model(name)).report()


def test_a_norm_that_holds_its_activation_keeps_it(timm):
    model = timm.create_model("mobilenetv2_050")
    convert(model)
    x = torch.tensor([-1.0, 3.0, 9.0])
    assert model.blocks[1][0].bn1(x).tolist() == [0, 3, 6]


def test_hugging_face_resnet(transformers):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3
    )
    model = transformers.ResNetForImageClassification(config)
    run = sooner.boost(model, sgd(model), "O0", config=manual(less_bn={}))
    assert "removed 3 of 6" in run.report()
    assert model(torch.randn(2, 3, 32, 32)).logits.abs().max() <= 1


@pytest.mark.parametrize("name", ["resnetv2_18", "vgg11_bn", "mobilenetv1_100"])
def test_other_structures_are_left_alone_and_told(timm, name):
    with pytest.warns(SoonerWarning, match="no trained BatchNorm sits in a residual"):
        assert convert(timm.create_model(name)).applied == []


def test_shortcut_may_come_first_in_the_sum():
    class Swapped(BasicBlock):
        def forward(self, x):
            return torch.add(
                self.downsample(x), self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            )

    model = Swapped(3, 4, 2)
    convert(model)
    assert names_of(model, RemovedNorm) == {"bn1", "downsample.1"}


def test_surgery_with_two_groups_leaves_each_live_parameter_in_exactly_one():
    model = small_resnet()
    decayed = [(n, p) for n, p in model.named_parameters() if p.dim() > 1]
    others = [(n, p) for n, p in model.named_parameters() if p.dim() <= 1]
    optimizer = torch.optim.SGD(
        [{"params": decayed, "weight_decay": 0.1}, {"params": others, "lr": 0.5, "momentum": 0.5}],
        lr=0.1,
        momentum=0.9,
    )
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    sooner.boost(model, optimizer, "O1")
    first, second = optimizer.param_groups
    assert (first["lr"], first["weight_decay"], first["momentum"]) == (0.05, 0.1, 0.9)
    assert (second["lr"], second["weight_decay"], second["momentum"]) == (0.25, 0, 0.5)
    live = dict(model.named_parameters())
    assert sorted(first["param_names"] + second["param_names"]) == sorted(live)
    for group in (first, second):
        assert all(live[n] is p for n, p in zip(group["param_names"], group["params"], strict=True))
    assert "fc.multiplier" in second["param_names"]  # that group sets two options
    assert set(optimizer.state) == set(live.values()) - {model.fc.multiplier}


def test_layers_that_the_user_froze_are_kept():
    model = small_resnet()
    model.layer1.requires_grad_(False)
    model.fc.requires_grad_(False)
    with pytest.warns(SoonerWarning, match="last linear layer is frozen"):
        sooner.boost(model, sgd(model), "O0", config=manual(less_bn={}))
    assert isinstance(model.layer1[0].bn1, nn.BatchNorm2d)
    assert isinstance(model.layer2[0].bn1, RemovedNorm)
    assert isinstance(model.fc, nn.Linear)


def test_the_head_is_the_linear_layer_that_runs_last():
    model = Hybrid()
    weight = model.head.weight
    optimizer = sgd(model)
    sooner.boost(model, optimizer, "O0", methods=[FNHead()])
    assert names_of(model, CosineHead) == {"head"}
    assert model.head.weight is weight
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    assert model.head.multiplier.item() != 1


def test_a_linear_layer_inside_the_network_is_no_head():
    model = nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 2, 1))
    with pytest.warns(SoonerWarning, match="does not end in a linear layer"):
        sooner.boost(model, sgd(model), "O0", methods=[FNHead()])


class TakesDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_resnet()

    def forward(self, batch):
        return self.body(batch["image"])


def test_surgery_asks_for_an_example_when_it_cannot_guess():
    model = TakesDict()
    with pytest.raises(ConfigError, match="example="):
        convert(model)
    assert convert(model, example={"image": torch.randn(1, 3, 8, 8)}).applied == ["less_bn"]


def test_surgery_finds_the_one_length_that_a_position_table_allows():
    class FixedLength(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
            self.positions = nn.Parameter(torch.zeros(1, 7, 4))

        def forward(self, x):
            return self.head(self.tokens(x) + self.positions)

    model = FixedLength()
    assert sooner.boost(model, sgd(model), "O0", methods=[FNHead()]).applied == ["fn_head"]


def test_surgery_that_breaks_the_model_is_undone():
    class ReadsItsHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = named(block=BasicBlock(3, 4, 1), pool=nn.AdaptiveAvgPool2d(1))
            self.fc = nn.Linear(4, 2)

        def forward(self, x):
            return self.fc(self.body(x).flatten(1).to(self.fc.bias.dtype))

    model = ReadsItsHead()
    optimizer = sgd(model)
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    before, state = weights_of(model), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ConfigError, match=r"skip=\['fn_head'\]"):
        sooner.boost(model, optimizer, "O1")
    assert list(model.state_dict()) == list(before)
    assert_same(weights_of(model), before)
    assert_same(optimizer.state_dict()["state"], state["state"])
    assert optimizer.state_dict()["param_groups"] == state["param_groups"]
    assert sooner.boost(model, optimizer, "O1", skip=["fn_head", "grad_freeze"]).applied == [
        "less_bn",
        "centralization",
    ]
