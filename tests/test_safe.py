"""The methods of level "safe", pinned so that they act whatever the machine's speed."""

import contextlib
import copy
import itertools
import platform
import random
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from contract import batch, use_cheap_compiler
from networks import Checkpointed, Hybrid, mlp6
from scripted import Loop, wide_mlp
from support import assert_same, pinned, sgd, weights_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sooner
from benchmarks.costs.freezing import tied_gpt2
from benchmarks.models import TransformerBlock
from sooner import methods as m
from sooner._versions import cuda_matmul_precision
from sooner.demo.resnet import ResNet
from sooner.errors import SoonerWarning
from sooner.functional import matmul_attention
from sooner.hardware.switches import Switch
from sooner.transforms import onednn
from sooner.transforms.base import Choice


def with_pins(model, **choices):
    optimizer = sgd(model)
    return optimizer, sooner.boost(model, optimizer, config=pinned(**choices))


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda module, args, output: seen.append(output))
    return seen


def operators_in(action):
    with torch.profiler.profile() as profile:
        action()
    return {event.name for event in profile.events()}


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters()}


def test_bfloat16_covers_training_calls_of_the_model_only():
    model, x = mlp6(), torch.randn(4, 3)
    with_pins(model, bfloat16=True)
    inner = outputs_of(model.fc0)
    assert (model(x).dtype, inner[-1].dtype) == (torch.float32, torch.bfloat16)
    assert not torch.is_autocast_enabled("cpu")
    assert model.fc0(x).dtype == torch.float32
    model.eval()(x)
    assert inner[-1].dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"dtype": torch.float16}, torch.float16), ({"enabled": False}, torch.float32)],
)
def test_the_users_own_autocast_wins(options, dtype):
    model, x = mlp6(), torch.randn(4, 3)
    with_pins(model, bfloat16=True)
    model(x)
    inner = outputs_of(model.fc0)
    with torch.autocast("cpu", **options):
        assert (model(x).dtype, inner[-1].dtype) == (dtype, dtype)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_in_forward_leaves_no_mode_on(error):
    model, x = Hybrid(), batch(0)[0]
    with_pins(model, bfloat16=True, attention="matmul", channels_last=True)
    model(x)

    def fail(*_):
        raise error

    with model.attention.projection.register_forward_hook(fail), pytest.raises(error):
        model(x)
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.overrides.has_torch_function((x,))
    inner = outputs_of(model.stem)
    model(x)
    assert inner[-1].dtype == torch.bfloat16


def test_a_pin_that_cannot_act_warns():
    model = mlp6().double()
    _, run = with_pins(model, bfloat16=True)
    with pytest.warns(SoonerWarning, match="bfloat16 does nothing.*float64"):
        assert model(torch.randn(4, 3).double()).dtype == torch.float64
    assert run.applied == []


@pytest.mark.parametrize("channels", [1, 3])
def test_channels_last_breaks_no_view(channels):
    class LeNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(channels, 4, 3), nn.Linear(36, 2)
            self.pool = nn.MaxPool2d(2)

        def forward(self, x):
            return self.fc(self.pool(self.conv(x)).view(len(x), -1))

    model, x = LeNet(), torch.randn(2, channels, 8, 8)
    reference = copy.deepcopy(model)
    _, run = with_pins(model, channels_last=True)
    for network in (model, reference):
        network(x).square().sum().backward()
    assert run.applied == ["channels_last"]
    torch.testing.assert_close(gradients_of(model), gradients_of(reference))
    assert len(nn.utils.parameters_to_vector(model.parameters())) > 0
    assert model.conv.weight.grad.is_contiguous()
    assert model.conv(x).is_contiguous()


def test_float32_convolutions_compute_in_float32():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)), batch(0)[0]
    exact = model(x).bfloat16().float()
    with_pins(model, bfloat16=True, float32_convolutions=["0"])
    assert_same(model(x), exact)


@pytest.mark.parametrize("seed", range(48))
def test_matmul_attention_equals_torchs_kernel(seed):
    torch.manual_seed(seed)
    queries, keys = [(5, 7), (7, 5), (40, 40), (23, 50)][seed % 4]  # the last two go in blocks
    grouped = seed % 5 == 0
    query = torch.randn(2, 4, queries, 4, dtype=torch.float64, requires_grad=True)
    key, value = torch.randn(2, 2, 2 if grouped else 4, keys, 4, dtype=torch.float64)
    allowed = torch.rand(2, 1, queries, keys) > 0.4
    allowed[0, 0, 1] = False  # a query that may see nothing
    bias = torch.randn(queries, keys, dtype=torch.float64, requires_grad=True)
    options = [
        {},
        {"is_causal": True},
        {"attn_mask": allowed},
        {"attn_mask": allowed[:, :, :1]},
        {"attn_mask": bias.masked_fill(~allowed, -torch.inf)},
        {"attn_mask": bias, "scale": 0.3},
    ][seed // 4 % 6]
    inputs = (query, key.requires_grad_(), value.requires_grad_(), bias)
    results = []
    for attend in (matmul_attention, F.scaled_dot_product_attention):
        output = attend(*inputs[:3], **options, enable_gqa=grouped)
        loss = output.sin().sum()
        results.append(
            (output, torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True))
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("length", [8, 64])
def test_matmul_attention_uses_one_dropout_mask_in_both_passes(length):
    query, value = torch.randn(1, 1, length, 4), torch.ones(1, 1, length, 4, requires_grad=True)
    output = matmul_attention(query, query, value, dropout_p=0.5)
    output.sum().backward()
    assert not torch.allclose(output, torch.ones_like(output))
    torch.testing.assert_close(value.grad.sum(), output.sum())  # the output is linear in `value`


@pytest.mark.parametrize("kind", ["torch", "hugging face"])
def test_the_attention_kernel_is_replaced_inside_library_models(kind):
    if kind == "torch":
        model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [4]])

        def loss(network):
            return network(x, src_key_padding_mask=padding).sin().sum()
    else:
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model, x = (
            tied_gpt2(2, attn_implementation="sdpa", **no_dropout),
            torch.randint(256, (2, 9)),
        )

        def loss(network):
            return network(x, labels=x).loss

    reference = copy.deepcopy(model)
    with_pins(model, attention="matmul")
    for network in (model, reference):
        loss(network).backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(reference))
    assert "aten::scaled_dot_product_attention" in operators_in(lambda: loss(reference))
    assert "aten::scaled_dot_product_attention" not in operators_in(lambda: loss(model))


@pytest.mark.parametrize("kernel", ["matmul", "float32"])
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "around the model"])
def test_checkpointing_repeats_the_same_kernels_and_precision(how, kernel):
    reference = Checkpointed(make_block=lambda: TransformerBlock(8, 2, causal=True))
    model, x = copy.deepcopy(reference), torch.randn(2, 5, 8)
    model.reentrant = {"reentrant": True, "non-reentrant": False}.get(how)
    for network in (model, reference):
        with_pins(network, bfloat16=True, attention=kernel)
    reference(x).square().sum().backward()
    output = checkpoint(model, x, use_reentrant=False) if how == "around the model" else model(x)
    output.square().sum().backward()
    assert_same(gradients_of(model), gradients_of(reference))


class _FunctionalShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
        self.weight = nn.Parameter(torch.randn(8, 4, 1, 1))

    def forward(self, x):
        return F.conv2d(self.stem(x), self.weight, stride=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 1, stride=2)),
        lambda: nn.Sequential(nn.Conv2d(3, 8, 1, stride=2), nn.Conv2d(8, 8, 3), nn.ReLU()),
        _FunctionalShortcut,
    ],
)
def test_narrow_strided_pointwise_convolutions_stay_channels_first(make):
    layouts = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default and args[1].shape[2:] == (1, 1):
                layouts.append(args[0].is_contiguous())
            return func(*args, **(kwargs or {}))

    model, x = make(), torch.randn(32, 3, 34, 34)
    reference = copy.deepcopy(model)
    _, run = with_pins(model, channels_last=True)
    model(x)
    with Watch():
        output = model(x)
    assert layouts == [True]
    assert run.applied == ["channels_last"]
    output.square().mean().backward()
    reference(x).square().mean().backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(reference))


def test_compilation_is_not_tried_where_its_layout_would_crash():
    model = nn.Conv2d(3, 8, 1, stride=2)
    run = Loop(model, m.Compile("untimed")).train(torch.randn(2, 3, 8, 8), 1).run
    assert "can crash" in run.report()


def _steps(model, optimizer, indices, late=None):
    for index in indices:
        model(batch(index)[0]).square().mean().backward()
        if late is not None and index == 0:
            late.grad = None
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "make",
    [
        lambda model: sgd(model, weight_decay=0.1),
        lambda model: sgd(model, weight_decay=0.1, dampening=0.5, maximize=True, lr=1e-3),
        lambda model: torch.optim.AdamW(model.parameters(), eps=1e-4),
    ],
)
def test_fused_steps_survive_late_gradients_layout_changes_and_loads(make):
    model = ResNet((3,), width=4)  # one stage: torch crashes on a narrow shortcut in channels-last
    reference = copy.deepcopy(model)
    optimizer, plain = make(model), make(reference)
    sooner.boost(model, optimizer, config=pinned(fused_optimizer="fused"))
    _steps(model, optimizer, range(2), late=model.conv1.weight)
    _steps(reference, plain, range(2), late=reference.conv1.weight)
    model.to(memory_format=torch.channels_last)
    _steps(model, optimizer, [2])
    _steps(reference, plain, [2])
    torch.testing.assert_close(weights_of(model), weights_of(reference))
    optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert any("_fused_" in name for name in operators_in(lambda: _steps(model, optimizer, [3])))
    _steps(reference, plain, [3])
    torch.testing.assert_close(weights_of(model), weights_of(reference))


def test_sparse_gradients_fall_back_from_the_fused_kernel():
    model = nn.Embedding(4, 2, sparse=True)
    optimizer, _ = with_pins(model, fused_optimizer="fused")
    before = model.weight.clone()
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert (model.weight != before).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_all_updated(dtype):
    model = nn.Linear(100, 1, bias=False, dtype=dtype)
    optimizer, _ = with_pins(model, fused_optimizer="fused")
    before = model.weight.clone()
    model(torch.ones(100, dtype=dtype)).backward()
    optimizer.step()
    assert (model.weight < before).all()


ALLOCATOR_SCRIPT = """
import resource, torch, sooner

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model(x).sum().backward()
    optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

model, x = torch.nn.Linear(4, 1024), torch.ones(16384, 4)
optimizer = torch.optim.SGD(model.parameters())
run = sooner.boost(model, optimizer, "O0", config={"allocator": {"use": True}})
during = min(faults() for _ in range(12))
run.remove()
print(during, max(faults() for _ in range(3)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
def test_the_allocator_keeps_memory_until_it_is_removed():
    output = subprocess.check_output([sys.executable, "-c", ALLOCATOR_SCRIPT], text=True)
    during, after = map(int, output.split())
    assert during < 16 < after


def test_inductor_compiles_the_tuned_path():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(2), TransformerBlock(4, 2, causal=True)
    )
    reference, x = copy.deepcopy(model), torch.randn(2, 3, 4, 4)
    with_pins(model, channels_last=True, attention="matmul", compile=True)
    names = operators_in(lambda: model(x).sin().sum().backward())
    reference(x).sin().sum().backward()
    assert any("CompiledFunction" in name for name in names)
    torch.testing.assert_close(gradients_of(model), gradients_of(reference), atol=1e-4, rtol=1e-4)


def test_compiled_passes_allow_retained_graphs_and_gradient_penalties(monkeypatch):
    use_cheap_compiler(monkeypatch.setattr)
    model, x = Hybrid(), batch(0)[0]
    _, run = with_pins(model, compile=True)
    model(x).sum().backward()
    model.zero_grad()
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    once = model.stem.weight.grad.clone()
    loss.backward()
    torch.testing.assert_close(model.stem.weight.grad, 2 * once)
    run.remove()

    model, x = mlp6(), torch.randn(4, 3, requires_grad=True)
    with_pins(model, compile=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert model.fc0.weight.grad.any()


def test_cuda_switches_are_set_in_updates_alone(monkeypatch):
    def switches():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_tf32, cuda_matmul_precision(), torch.backends.cudnn.benchmark

    for kind in (m.TF32, m.CudnnAutotune):
        monkeypatch.setattr(kind, "choose", lambda self, profile: Choice(True))
    before, loop = switches(), Loop(mlp6(), m.TF32(True), m.CudnnAutotune(True))
    loop.model(torch.randn(4, 3)).sum().backward()
    assert switches() == (True, "tf32", True)
    loop.optimizer.step()
    assert switches() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "config",
    [
        None,
        pinned(
            bfloat16=True,
            channels_last=True,
            attention="efficient",
            cudnn_autotune=True,
            fused_optimizer="fused",
        ),
    ],
)
def test_safe_on_cuda(config):
    model = Hybrid().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    x, y = (tensor.cuda() for tensor in batch(0, 32))
    state = torch.cuda.get_rng_state()
    run = sooner.boost(model, optimizer, config=config, example=x)
    assert_same(torch.cuda.get_rng_state(), state)
    losses = []
    for _ in range(30):
        losses.append(F.cross_entropy(model(x), y))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "failed" not in run.report()
    assert losses[-1] < 0.8 * losses[0]
    run.remove()


def _with_any_strides(rng):
    """Transposed, sliced, or with axes of one element."""
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
    tensor = torch.randn([2 * length + 1 for length in shape])
    for axis, length in enumerate(shape):
        step = rng.choice([1, 1, 2])
        tensor = tensor[(slice(None),) * axis + (slice(rng.randint(0, 1), None, step),)]
        tensor = tensor.narrow(axis, 0, length)
    tensor = tensor.contiguous() if rng.random() < 0.6 else tensor
    return tensor.permute(rng.sample(range(len(shape)), len(shape)))


@pytest.mark.parametrize("seed", range(40))
def test_parameters_of_any_strides_are_updated_as_in_plain_pytorch(seed):
    class Weights(nn.ParameterList):
        __call__ = nn.Module.__call__

        def forward(self, x):
            return sum((weight * x).sin().square().sum() for weight in self)

    results = []
    for is_boosted in (False, True):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        model = Weights(nn.Parameter(_with_any_strides(rng)) for _ in range(rng.randint(1, 3)))
        optimizer = rng.choice([sgd, lambda m: torch.optim.AdamW(m.parameters(), 0.1)])(model)
        run, versions = is_boosted and sooner.boost(model, optimizer), []
        for index in range(6):
            if index == 3:  # other strides, for the same shape
                model[0].data = torch.stack([model[0].data] * 2, -1)[..., rng.randint(0, 1)]
            model(index + 1).backward()
            optimizer.step()
            optimizer.zero_grad()
            versions.append(model[-1]._version)
        assert versions == sorted(set(versions))
        results.append([weight.detach().untyped_storage() for weight in model])
    assert "fused_optimizer" in run.applied
    for plain, ours in zip(*results, strict=True):  # also the memory in the gaps
        whole = (torch.empty(0).set_(storage) for storage in (ours, plain))
        torch.testing.assert_close(*whole, atol=1e-3, rtol=1e-3)


VALIDATION_SCRIPT = """
import psutil, torch, sooner

model = torch.nn.Sequential(torch.nn.Linear(4, 1024), torch.nn.Linear(1024, 4))
x = torch.ones(9000, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
run = sooner.boost(model, optimizer)
for _ in range(5):
    model(x).sum().backward()
    optimizer.step()
before = psutil.Process().memory_info().rss
with torch.no_grad():
    predictions = [model.eval()(x) for _ in range(30)]
print("allocator" in run.applied, (psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
def test_a_validation_that_keeps_its_predictions_does_not_grow_the_heap():
    output = subprocess.run(
        [sys.executable, "-c", VALIDATION_SCRIPT], capture_output=True, text=True
    )
    is_applied, mebibytes = output.stdout.split()
    assert (is_applied, output.stderr) == ("True", "")
    assert int(mebibytes) < 3 * 35  # one activation has 35


def test_the_allocator_stands_aside_if_training_keeps_growing_the_heap(monkeypatch):
    ends = itertools.count(step=50 << 20)
    libc = types.SimpleNamespace(mallopt=max, malloc_trim=abs, sbrk=lambda _: next(ends))
    monkeypatch.setattr("sooner.transforms.allocator._libc", lambda: libc)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", ""))
    loop = Loop(mlp6(), m.Allocator("untimed"))
    assert loop.train(torch.ones(4, 3), 5).applied == ["allocator"]
    assert "the heap kept growing" in loop.train(torch.ones(4, 3), 3).report


def test_float32_products_go_to_onednn_in_updates_and_evaluation_and_stay_exact(monkeypatch):
    model, x, seen = wide_mlp(width=256), torch.randn(256, 16), []
    loop, plain = Loop(model, m.OneDnn("untimed")), Loop(copy.deepcopy(model))
    if not loop.train(x, 1).applied:
        pytest.skip(loop.report)
    for register in (model[2].register_forward_hook, model[2].register_full_backward_hook):
        register(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    torch.testing.assert_close(
        weights_of(loop.train(x, 1).model), weights_of(plain.train(x, 2).model)
    )
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), plain.model(x))
    assert (seen, torch.get_float32_matmul_precision()) == (["medium"] * 3, "highest")


@pytest.mark.parametrize(("width", "use", "setting"), [
    (512, "auto", "medium"), (256, "auto", "highest"), (512, False, "highest"),
])  # fmt: skip
def test_a_large_models_first_update_goes_to_onednn(monkeypatch, width, use, setting):
    if onednn._refusal(torch.device("cpu")) or onednn._inexactness():
        pytest.skip("oneDNN would round here")
    monkeypatch.setattr(onednn, "_is_known_to_pay", lambda: True)
    model, x, seen = wide_mlp(width=width), torch.randn(8, 16), []
    plain = Loop(copy.deepcopy(model)).train(x, 1)
    model[2].register_forward_hook(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    Loop(model, m.OneDnn(use)).train(x, 1)
    assert (seen, torch.get_float32_matmul_precision()) == ([setting], "highest")
    torch.testing.assert_close(weights_of(model), weights_of(plain.model))


def test_a_small_evaluation_batch_does_not_go_to_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_speed_up", lambda: 2.0)
    model, x, seen = wide_mlp(width=256), torch.randn(1024, 16), []
    if not (loop := Loop(model, m.OneDnn())).train(x, 2).applied:
        pytest.skip(loop.report)
    model[2].register_forward_hook(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    with torch.no_grad():
        model.eval()(x), model(x[:1])
    assert seen == ["medium", "highest"]


def test_onednn_stays_off_where_it_would_round(monkeypatch):
    @contextlib.contextmanager
    def rounding():
        with torch.autocast("cpu"):
            yield

    monkeypatch.setattr(onednn, "ONEDNN", Switch(rounding))
    monkeypatch.setattr(onednn, "_inexactness", onednn._inexactness.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "would round" in Loop(mlp6(), m.OneDnn("untimed")).train(torch.ones(4, 3), 1).report


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a model")
def test_a_boosted_model_can_be_scripted_and_goes_on_training():
    loop, x = Loop(wide_mlp(), m.Bfloat16("untimed")), torch.randn(4, 16)
    scripted = torch.jit.script(loop.train(x, 2).model)
    assert_same(scripted(x), copy.deepcopy(loop.model)(x))
    assert not loop.model(x).equal(scripted(x))
    assert loop.train(x, 2).applied == ["bfloat16"]
