"""Boosted loops on padded batches give what plain ones give, or the method says why it is off."""

import copy

import pytest
import torch
from contract import use_cheap_compiler
from padded import LOSSES, Cube, Tagger, padded_batch
from support import assert_same, sgd, weights_of
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sooner
from sooner.errors import SoonerWarning
from sooner.methods import Bfloat16, Compile, DeadRows, Dropout
from sooner.transforms import dead_rows
from sooner.transforms.deferred import Deferred


class Loop:
    def __init__(self, model, *methods):
        self.model = copy.deepcopy(model)
        self.optimizer = sgd(self.model)
        self.run = sooner.boost(self.model, self.optimizer, "O0", methods=methods, total_steps=500)

    def step(self, index, loss=LOSSES["tokens"]):
        torch.manual_seed(index)
        batch = padded_batch()
        output = self.model(*batch[:2])
        loss(output, *batch[1:]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output

    def detail(self, name="dead_rows"):
        return self.run.as_dict()["methods"][name]["detail"]


def both(model=None, use="untimed"):
    model = model or Tagger().double()
    return Loop(model), Loop(model, DeadRows(use))


@pytest.fixture
def any_size(monkeypatch):
    """Otherwise autotuning passes over models as small as these."""
    monkeypatch.setitem(dead_rows._OVERHEAD, "cpu", 0)


def test_labels_may_reach_the_padding_in_a_later_batch():
    loops = both()
    for loop in loops:
        for index, name in enumerate(["first", "tokens", "tokens", "labelled padding", "mean"]):
            loop.step(index, LOSSES[name])
    assert loops[1].run.applied == ["dead_rows"]
    assert_close(*(weights_of(loop.model) for loop in loops))


def test_evaluation_and_passes_without_gradients_stay_plain():
    (_, loop), batch = both(), padded_batch()
    assert isinstance(loop.step(0), Deferred)
    expected = copy.deepcopy(loop.model)(*batch[:2])
    with torch.no_grad():
        outputs = [loop.model(*batch[:2])]
    outputs.append(loop.model.eval()(*batch[:2]))
    assert {type(output) for output in outputs} == {torch.Tensor}
    assert_same(outputs, [expected] * 2)


def test_outputs_that_are_read_after_every_update_are_exact():
    assert_close(*([loop.step(index).sum() for index in range(5)] for loop in both()))


def test_outputs_that_are_collected_are_exact_and_no_longer_deferred():
    plain, ours = ([loop.step(index).argmax(-1) for index in range(6)] for loop in both())
    assert {type(output) for output in ours[3:]} == {torch.Tensor}
    assert_same(torch.cat(ours), torch.cat(plain))


def test_a_state_that_the_model_carries_across_updates_is_exact():
    class Remembering(Tagger):
        memory = 0

        def forward(self, tokens, live):
            x = self.layers[0](self.tokens(tokens) + self.memory, live)
            self.memory = x.detach().flip(1)
            return self.head(x)

    loops = both(Remembering().double())
    for loop in loops:
        for index in range(6):
            loop.step(index)
    assert loops[1].run.applied == ["dead_rows"]
    assert_close(*(weights_of(loop.model) for loop in loops))


def test_a_first_late_read_in_mid_run_warns_once_and_later_ones_are_exact():
    plain, loop = both()
    for index in range(4):
        plain.step(index), loop.step(index)
    plain.step(4)
    with pytest.warns(SoonerWarning, match="computed with the new weights") as caught:
        loop.step(4).sum()
    assert len(caught) == 1
    assert_close(loop.step(5).sum(), plain.step(5).sum())


@pytest.mark.parametrize("kind", [DeadRows, Dropout])
@pytest.mark.parametrize("first_update", [0, 3])
def test_a_pass_that_is_replayed_gets_the_same_dropout(kind, first_update):
    loop, batch = Loop(Tagger(p=0.3), kind("untimed")), padded_batch()
    for index in range(first_update):
        loop.step(index)
    with torch.no_grad(), torch.random.fork_rng():
        expected = loop.model(*batch[:2])
    assert_close(loop.model(*batch[:2]), expected)
    assert "from the same random state" in loop.detail(kind.name)


def test_a_checkpoint_around_the_whole_model_repeats_its_dropout():
    loop, (tokens, live, _) = Loop(Tagger(p=0.3), DeadRows("untimed")), padded_batch()
    loop.step(0)
    for reentrant in (False, True):
        scale = torch.ones((), requires_grad=True)
        total = checkpoint(
            lambda scale: (loop.model(tokens, live)[live] * scale).sum(),
            scale,
            use_reentrant=reentrant,
        )
        total.backward()
        assert_close(scale.grad, total)


def test_it_holds_beside_lowered_products():
    model = Tagger(["wide", "fused", "wide"])
    loops = Loop(model, Bfloat16("products")), Loop(model, Bfloat16("products"), DeadRows(True))
    for loop in loops:
        for index in range(3):
            loop.step(index)
    assert loops[1].run.applied == ["bfloat16", "dead_rows"]
    assert_close(*(weights_of(loop.model) for loop in loops), atol=2e-3, rtol=0)


def test_autotuning_passes_over_a_small_model():
    _, loop = both(use="auto")
    assert type(loop.step(0)) is torch.Tensor
    assert "too small" in loop.detail()


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (LOSSES["everything"], "reads 100% of the rows"),
        (lambda y, live, labels: Cube.apply(y)[live].mean(), "goes through Cube"),
    ],
)
def test_it_is_never_on_under_a_loss_that_does_not_suit_it(loss, reason, any_size):
    _, loop = both(use="auto")
    assert {type(loop.step(index, loss)) for index in range(12)} == {torch.Tensor}
    assert reason in loop.detail()


def test_it_is_never_on_if_weights_change_between_the_pass_and_the_loss(any_size):
    def with_noise(loop):
        def loss(*arguments):
            loop.model.head.weight.data.mul_(0.9)
            return LOSSES["tokens"](*arguments)

        return [loop.step(index, loss).detach() for index in range(12)]

    plain, loop = both(use="auto")
    assert_same(with_noise(loop), with_noise(plain))
    assert "changes the weights" in loop.detail()


def test_it_stands_aside_if_the_pass_overwrites_a_weight():
    model = Tagger()
    model.tokens.max_norm = 1.0
    _, loop = both(model)
    loop.step(0)
    assert "overwrites tokens.weight" in loop.detail()


def test_autotuning_times_it_and_the_run_ends_where_plain_does(any_size):
    loops = both(use="auto")
    for loop in loops:
        kinds = {type(loop.step(index)) for index in range(30)}
    assert kinds == {torch.Tensor, Deferred}
    assert "for an update's passes" in loop.detail()
    assert_close(*(weights_of(loop.model) for loop in loops))


@pytest.mark.parametrize("way", [True, "blocks"])
def test_a_pass_that_sooner_compiles_stays_whole(way, monkeypatch):
    use_cheap_compiler(monkeypatch.setattr)
    model = Tagger(["gelu"] * 3)
    plain, loop = Loop(model), Loop(model, DeadRows(True), Compile(way))
    output = loop.step(0)
    assert type(output) is torch.Tensor
    assert_close(output, plain.step(0))


def test_it_stands_aside_under_the_users_compile():
    _, loop = both()
    loop.model = torch.compile(loop.model, backend="eager")
    assert type(loop.step(0)) is torch.Tensor
    assert "compiled" in loop.detail()
