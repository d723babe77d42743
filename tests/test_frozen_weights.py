"""Frozen weights are cast once, and nothing but the count of casts shows it."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from contract import use_cheap_compiler
from support import DEVICE, assert_same, weights_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sooner
from sooner.methods import Bfloat16, Compile, FrozenWeights


class Adapted(nn.Module):
    """The head is tied to the embedding, and only `adapter` is trained."""

    def __init__(self, is_exact):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.first, self.second = (
            nn.Embedding(40, 16),
            *(nn.Linear(16, 16) for _ in "ab"),
        )
        if is_exact:
            self.bfloat16().float()
        self.requires_grad_(False)
        self.adapter = nn.Linear(16, 16)

    def forward(self, tokens):
        x = self.first(self.adapter(self.table(tokens)).tanh())
        x = checkpoint(self.second, x.tanh(), use_reentrant=False)
        return F.linear(x, self.table.weight)


class Loop:
    def __init__(self, *methods, is_exact=True):
        self.model = Adapted(is_exact).to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.run = sooner.boost(self.model, self.optimizer, "O0", methods=methods, total_steps=99)
        self.autocast = not any(isinstance(method, Bfloat16) for method in methods)
        self.tokens = torch.arange(24, device=DEVICE).view(4, 6)

    def train(self, steps=2):
        for _ in range(steps):
            if self.autocast:
                with torch.autocast(DEVICE, torch.bfloat16):
                    logits = self.model(self.tokens)
            else:
                logits = self.model(self.tokens)
            F.cross_entropy(logits[:, 0].float(), self.tokens[:, 1]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def casts(self):
        with Casts() as casts:
            self.train(1)
        return casts.count


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._to_copy.default and args[0].shape == (16, 16)
        return func(*args, **(kwargs or {}))


OTHERS = {
    "autocast": list,
    "pinned autocast": lambda: [Bfloat16(True)],
    "lowered products": lambda: [Bfloat16("products")],
}


@pytest.mark.parametrize("others", OTHERS)
def test_the_weights_end_the_same_with_no_further_cast(others):
    plain, ours = (
        Loop(*OTHERS[others](), *own).train(3) for own in ([], [FrozenWeights("untimed")])
    )
    assert plain.casts() - ours.casts() == 3  # checkpointing runs the second layer twice
    assert ours.model.first.weight.dtype == torch.float32
    assert_same(weights_of(ours.model), weights_of(plain.model))


def _as_data(loop):
    other = nn.Linear(16, 16, device=DEVICE)
    other.weight.data = loop.model.first.weight
    return other.weight


def _through_numpy(loop):
    array = loop.model.first.weight.cpu().numpy()
    loop.train()
    array *= 2


def _reloaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"sooner" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


def _evaluated(loop):
    with torch.inference_mode():
        output = loop.model.eval()(loop.tokens)
    loop.model.train()
    return output


ACTIONS = {
    "state_dict": lambda loop: loop.model.state_dict(),
    "merge": lambda loop: loop.model.first.weight.data.add_(1e-4).clone(),
    "load": lambda loop: loop.model.load_state_dict(Adapted(False).state_dict()) and 0,
    "unfreeze": lambda loop: loop.model.first.requires_grad_() and 0,
    "copy": lambda loop: dict(copy.deepcopy(loop.model).named_parameters()),
    "pickle": lambda loop: _reloaded(loop.model),
    "round": lambda loop: loop.model.half().float() and 0,
    "evaluate": _evaluated,
    "call a layer": lambda loop: loop.model.first(torch.ones(16, device=DEVICE)),
    "remove": lambda loop: loop.run.remove(),
    "hand on": _as_data,
    "wrap": lambda loop: nn.Parameter(loop.model.first.weight),
    "replace": lambda loop: setattr(loop.model.first.weight, "data", loop.model.second.weight.T),
    "script": lambda loop: torch.jit.script(loop.model.first)(torch.ones(16, device=DEVICE)),
    "numpy": _through_numpy,
}


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("action", ACTIONS)
def test_whatever_the_loop_does_with_a_weight_goes_as_in_plain_pytorch(action, is_exact):
    if action == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch cannot script a model")
    outcomes = []
    for methods in ([], [FrozenWeights("untimed")]):
        loop = Loop(*methods, is_exact=is_exact).train()
        assert loop.run.applied == [method.name for method in methods]
        outcomes.append((ACTIONS[action](loop), weights_of(loop.train().model)))
    assert_same(*outcomes)


def test_a_write_through_a_kept_alias_counts():
    outcomes = []
    for methods in ([], [FrozenWeights(True)]):
        loop = Loop(*methods).train()
        alias = loop.model.first.weight.data
        loop.train()
        alias.mul_(2)
        outcomes.append(weights_of(loop.train().model))
    assert_same(*outcomes)


def test_compiled_passes_get_plain_weights(monkeypatch):
    use_cheap_compiler(monkeypatch.setattr)
    loops = (Loop(*own, Compile(True)).train() for own in ([], [FrozenWeights(True)]))
    assert_same(*(weights_of(loop.model) for loop in loops))


def test_it_stays_off_in_float32():
    loop = Loop(Bfloat16(False), FrozenWeights()).train()
    assert "the products run in float32" in loop.run.report()
