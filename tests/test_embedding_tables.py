"""Updating only the used rows of a table gives the dense update, whatever the loop does."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from sooner.methods import EmbeddingTables, FusedOptimizer
from sooner.profile.pytree import tensors_in

ROWS = 400
_CHEAP = ("index_", "is_set_to", "_lazy_clone", "embedding", "new_empty")
OPTIMIZERS = {
    "AdamW": lambda weights: optim.AdamW(weights, 0.05, weight_decay=0.3),
    "fused": lambda weights: optim.AdamW(weights, 0.05, amsgrad=True, fused=True),
    "Adam": lambda weights: optim.Adam(weights, 0.05),
    "SGD": lambda weights: optim.SGD(weights, 0.05, 0.9, nesterov=True),
    "RMSprop": lambda weights: optim.RMSprop(weights, 0.01, momentum=0.5, centered=True),
}


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(ROWS, 4, padding_idx=0), nn.EmbeddingBag(ROWS, 4)

    def forward(self, ids):
        return (self.users(ids).sum(1) * self.items(ids)).square().mean()


class Loop:
    def __init__(self, *methods, optimizer=OPTIMIZERS["AdamW"]):
        self.model = Recommender().double()
        self.table, self.optimizer = self.model.users.weight, optimizer(self.model.parameters())
        self.run = sooner.boost(self.model, self.optimizer, "O0", methods=methods)
        self.generator, self.kept = torch.Generator().manual_seed(0), []

    def backward(self, size=2):
        ids = torch.randint(ROWS, (size, 3), generator=self.generator)
        self.model(ids.index_fill(1, torch.tensor(0), 0)).backward()

    def train(self, steps, before_step=None, after_step=None, size=2):
        for _ in range(steps):
            self.backward(size)
            before_step and before_step(self)
            self.optimizer.step()
            after_step and after_step(self)
            self.optimizer.zero_grad()
        return self

    def outcome(self):
        self.backward()
        state = self.optimizer.state_dict()["state"]
        return self.model.state_dict(), state, self.table.grad, self.kept


class Sweeps(TorchDispatchMode):
    """Counts the operators that go through all of a tensor."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        is_cheap = func.is_view or any(word in name for word in _CHEAP)
        is_cheap &= "backward" not in name
        sizes = [own.shape for own in tensors_in((args, result))]
        self.count += not is_cheap and any(own[:1] == (ROWS,) and len(own) == 2 for own in sizes)
        return result


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("use", [True, "untimed"])
def test_weights_state_and_gradients_are_the_dense_ones(name, use):
    methods = [EmbeddingTables(use), FusedOptimizer("untimed")]
    plain, ours = (Loop(*own, optimizer=OPTIMIZERS[name]).train(8) for own in ([], methods))
    assert "embedding_tables" in ours.run.applied
    assert_close(ours.outcome(), plain.outcome())
    assert type(ours.table.grad) is torch.Tensor
    assert [len(group["params"]) for group in ours.optimizer.param_groups] == [2]


@pytest.mark.parametrize(("name", "sweeps"), [("Adam", 0), ("AdamW", 1)])
def test_only_weight_decay_goes_through_the_whole_table(name, sweeps):
    loop = Loop(EmbeddingTables(True), optimizer=OPTIMIZERS[name])
    loop.model.items.requires_grad_(False)
    loop.train(3)
    with Sweeps() as seen:
        loop.train(1)
    assert seen.count == sweeps


def _load(loop):
    state = copy.deepcopy(loop.optimizer.state_dict())
    state["state"][0]["exp_avg"][7] += 1
    loop.optimizer.load_state_dict(state)


def _keep_an_alias(loop):
    loop.kept = loop.kept or [loop.optimizer.state[loop.table]["exp_avg"].numpy()]
    loop.kept[0][loop.run.updates] += 1


ACTIONS = {
    "clip": lambda loop: nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01),
    "accumulate": Loop.backward,
    "write to the gradient": lambda loop: loop.table.grad.data[loop.run.updates + 5].add_(1),
    "write through NumPy": lambda loop: loop.table.grad.numpy()[loop.run.updates + 5].fill(1),
    "keep the gradient": lambda loop: loop.kept.append(loop.table.grad),
    "penalty": lambda loop: loop.table.square().sum().backward(),
    "write to the state": lambda loop: loop.optimizer.state[loop.table]["exp_avg"].data[9].add_(1),
    "keep an alias of the state": _keep_an_alias,
    "load": _load,
    "hook": lambda loop: loop.optimizer.register_step_post_hook(
        lambda *_: loop.kept.append(loop.table.detach().clone())
    ),
}


@pytest.mark.parametrize("moment", ["before_step", "after_step"])
@pytest.mark.parametrize("action", ACTIONS)
def test_whatever_the_loop_does_goes_as_in_plain_pytorch(action, moment):
    loops = [Loop(*methods).train(3) for methods in ([], [EmbeddingTables(True)])]
    assert_close(*(loop.train(3, **{moment: ACTIONS[action]}).train(2).outcome() for loop in loops))


def test_a_table_that_fills_up_gets_the_dense_update():
    loops = [Loop(*methods) for methods in ([], [EmbeddingTables(True)])]
    assert_close(*(loop.train(3).train(3, size=90).outcome() for loop in loops))


def test_its_gradient_can_be_differentiated_and_batched():
    results, ids = [], torch.tensor([[0, 1, 2], [2, 3, 4]])
    for methods in ([], [EmbeddingTables(True)]):
        loop = Loop(*methods).train(1)
        loop.model.items.requires_grad_(False)
        (first,) = torch.autograd.grad(loop.model(ids), loop.table, create_graph=True)
        seeds = torch.tensor([1.0, 2.0], dtype=torch.float64)
        batched = torch.autograd.grad(loop.model(ids), loop.table, seeds, is_grads_batched=True)
        results.append((batched, torch.autograd.grad(first.square().sum(), loop.table)))
    assert_close(*results)


def test_it_stays_off_where_the_optimizer_moves_every_row():
    loop = Loop(EmbeddingTables("untimed"), optimizer=lambda own: optim.Adam(own, weight_decay=0.1))
    assert "the optimizer moves rows that have no gradient" in loop.train(2).run.report()
