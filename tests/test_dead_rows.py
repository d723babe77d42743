"""Folded batches give what plain ones give, with less arithmetic, or the report says why not."""

import copy
import functools
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from contract import use_cheap_compiler
from padded import (
    CLASSES,
    LAYERS,
    LOSSES,
    MASKED_LOSSES,
    MASKS,
    PADDINGS,
    WIDTH,
    Tagger,
    Transformer,
    draw,
    padded_batch,
    with_prefixes,
)
from support import assert_same, on_two_ranks, parameters_in, sgd, weights_of
from tensor_uses import USES
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import sooner
from benchmarks.fine_tuning.counts import multiplications, products
from sooner.methods import Attention, Compile, DeadRows, FrozenWeights
from sooner.profile.pytree import tensors_in
from sooner.profile.trace import nodes_behind
from sooner.transforms import dead_rows
from sooner.transforms.folding import sweep
from sooner.transforms.stand_in import StandIn


class Loop:
    def __init__(self, model, *methods, prepare=lambda model: model):
        self.model = prepare(copy.deepcopy(model))
        self.optimizer = sgd(self.model)
        self.run = sooner.boost(self.model, self.optimizer, "O0", methods=methods, total_steps=500)

    def gradients(self, batch, loss="tokens"):
        self.model.zero_grad()
        output = self.model(*batch[:2])
        value = LOSSES.get(loss, loss)(output, *batch[1:])
        value.backward()
        named = self.model.named_parameters()
        return {"loss": value} | {
            n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in named
        }

    def step(self, index, loss="tokens"):
        torch.manual_seed(index)
        batch = padded_batch()
        output = self.model(*batch[:2])
        LOSSES[loss](output, *batch[1:]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output

    @property
    def detail(self):
        return self.run.as_dict()["methods"]["dead_rows"]["detail"]


def both(model=None, use=True, **options):
    model = model or Transformer().double()
    return Loop(model, **options), Loop(model, DeadRows(use), **options)


def assert_as_plain(model, steps):
    plain, ours = both(model)
    for batch, loss in steps:
        actual, expected = ours.gradients(batch, loss), plain.gradients(batch, loss)
        assert_close(actual.pop("loss"), expected.pop("loss"), equal_nan=True)
        # In plain PyTorch, NaN in the padding spreads to the gradients.
        actual = {name: actual[name].where(~own.isnan(), own) for name, own in expected.items()}
        assert_close(actual, expected, equal_nan=True)
    assert ours.run._runtime.pipeline.techniques[0].failure is None, ours.detail


def share_computed(model, batch, loss="tokens"):
    """Of the arithmetic of a step, once the loop's habits are known."""
    loops = both(model)
    for loop in 2 * loops:
        loop.gradients(batch, loss)
    assert_close(*(loop.gradients(batch, loss) for loop in loops))
    plain, ours = (
        multiplications(functools.partial(loop.gradients, batch, loss)) for loop in loops
    )
    return ours / plain


def live_share(batch):
    return batch[1].float().mean()


@pytest.mark.parametrize("seed", range(60))
def test_random_models_masks_labels_and_prefixes_give_what_plain_gives(seed):
    assert_as_plain(*draw(seed))


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_gives_what_plain_gives(layer):
    steps = [(padded_batch(padding), "tokens") for padding in ("right", "left", "empty row")]
    assert_as_plain(Tagger(["fused", layer, "layer norm"]).double(), steps)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_gives_what_plain_gives(loss):
    for padding in PADDINGS:
        assert_as_plain(Transformer().double(), [(padded_batch(padding), loss)])


@pytest.mark.parametrize("mask", MASKS[:-1])
@pytest.mark.parametrize(
    "options", [{}, {"is_written": True, "is_causal": False}, {"reentrant": False}]
)
def test_padding_is_left_out(mask, options):
    batch = padded_batch(batch=16, length=12)
    assert (
        share_computed(Transformer(mask=mask, **options).double(), batch) < live_share(batch) + 0.1
    )


@pytest.mark.parametrize("padding", ["left", "holes"])
def test_padding_anywhere_is_left_out(padding):
    batch = padded_batch(padding, batch=16, length=24)
    assert share_computed(Transformer(False).double(), batch) < live_share(batch) + 0.15


@pytest.mark.parametrize("loss", sorted(MASKED_LOSSES.keys() - {"one by one"}))
def test_losses_that_mask_their_padding_do_not_read_it(loss):
    batch = padded_batch(batch=16, length=12)
    assert share_computed(Transformer().double(), batch, loss) < 0.6


class Encoder(Tagger):
    def __init__(self, **options):
        super().__init__([])
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens, live):
        dim = 0 if self.encoder.layers[0].self_attn.batch_first else 1
        x = self.encoder(self.tokens(tokens).transpose(0, dim), src_key_padding_mask=~live)
        return self.head(x.transpose(0, dim))


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_encoder_computes_less(batch_first):
    batch = padded_batch(batch=16, length=12)
    assert share_computed(Encoder(batch_first=batch_first).double(), batch) < 0.7


def grouped(size=8, prompt=16, answer=4):
    tokens, live, labels = padded_batch("none", 2 * size, prompt + answer)
    tokens[:, :prompt] = tokens[::size, :prompt].repeat_interleave(size, 0)
    return tokens, live, labels.index_fill(1, torch.arange(prompt), -100)


@pytest.mark.parametrize("mask", ["bool", "lowest"])
def test_a_shared_prefix_is_computed_once(mask):
    assert share_computed(Transformer(mask=mask).double(), grouped()) < 0.55


@pytest.mark.parametrize("model", [Transformer(is_causal=False), Transformer(p=0.1)])
def test_a_prefix_that_sees_the_rest_or_has_dropout_is_not_shared(model):
    plain, ours = both(model)
    gradients = []
    for loop in (plain, ours):
        torch.manual_seed(0)
        gradients.append(loop.gradients(grouped()))
    assert_close(*gradients)


def test_equal_rows_with_gradients_of_their_own_are_not_shared():
    class Perturbed(Transformer):
        def __init__(self):
            super().__init__()
            self.nudge = nn.Parameter(torch.zeros(16, 20, WIDTH))
            self.tokens.register_forward_hook(lambda layer, args, rows: rows + layer.nudge)
            self.tokens.nudge = self.nudge

    assert_as_plain(Perturbed().double(), [(grouped(), "tokens")] * 2)


def test_after_the_last_attention_only_the_pooled_position_is_computed():
    class Pooled(Transformer):
        def forward(self, tokens, live):
            return self.states(tokens, live)[:, self.position, None] + 0

    model, batch = Pooled(False).double(), padded_batch(batch=16, length=12)
    model.position = 0
    assert (
        share_computed(model, batch, "everything")
        < share_computed(Transformer(False), batch) - 0.05
    )
    loops = both(model)
    for position in (0, 0, 1, 0, -1):
        for loop in loops:
            loop.model.position = position
        assert_close(*(loop.gradients(batch, "everything") for loop in loops))


def test_labels_may_reach_the_padding_in_a_later_batch():
    loops = both(use="untimed")
    for loop in loops:
        for index, loss in enumerate(["first", "tokens", "tokens", "labelled padding", "mean"]):
            loop.step(index, loss)
    assert loops[1].run.applied == ["dead_rows"]
    assert "reads its padding" in loops[1].detail
    assert_close(*(weights_of(loop.model) for loop in loops))


class States(Transformer):
    def forward(self, tokens, live):
        return self.states(tokens, live)


@pytest.mark.parametrize("kind", [Transformer, States])
@pytest.mark.parametrize("use", USES)
def test_the_loop_can_do_with_an_output_what_it_does_with_any_tensor(use, kind):
    batch, results = padded_batch(), []
    for loop in both(kind().double()):
        output = loop.model(*batch[:2])
        results.append(USES[use](output))
        terms = [t.square().sum() for t in tensors_in(results[-1]) if t.grad_fn is not None]
        if terms:
            results[-1] = (
                results[-1],
                torch.autograd.grad(sum(terms), loop.model.tokens.weight, allow_unused=True),
            )
    assert type(output) is StandIn
    assert_close(*results)


def test_a_mistake_raises_what_it_raises_in_plain_pytorch():
    tokens, live, labels = padded_batch()
    mistakes = [
        lambda y: y + torch.ones(5),
        lambda y: y.mT.view(-1),
        lambda y: y @ torch.ones(CLASSES, 2, dtype=torch.float64),
        lambda y: F.cross_entropy(y.flatten(0, 1), labels.flatten() + 200),
        lambda y: F.cross_entropy(y.flatten(0, 1), labels[0]),
        lambda y: y.gather(2, tokens[..., None] + 200),
        lambda y: y[torch.tensor([99])],
        lambda y: y.numpy(),
    ]
    for mistake in mistakes:
        errors = []
        for loop in both(Transformer()):
            with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
                mistake(loop.model(tokens, live))
            errors.append((caught.type, str(caught.value).replace("dimension 1", "dimension 2")))
        assert errors[0] == errors[1]


@pytest.mark.parametrize("kind", [Transformer, States])
def test_outputs_that_are_read_after_later_updates_have_their_own_weights(kind):
    loops = both(kind().double())
    plain, ours = ([loop.step(index, "mean") for index in range(12)] for loop in loops)
    assert (type(ours[0]), type(ours[-1])) == (StandIn, torch.Tensor)  # they would fill the memory
    assert_close(torch.cat(ours), torch.cat(plain))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_pass_with_weights_that_are_swapped_in_keeps_those(is_frozen):
    batch, results = padded_batch(), []
    for loop in both():
        loop.step(0)
        loop.model.layers.requires_grad_(not is_frozen)
        weights, kept = list(loop.model.parameters()), weights_of(loop.model).values()
        for weight in weights:
            weight.data.mul_(0.5)
        reference = loop.model(*batch[:2]).detach()
        for weight, values in zip(weights, kept, strict=True):
            weight.data.copy_(values)
        logits, live = loop.model(*batch[:2]), batch[1]
        kl = F.kl_div(logits[live].log_softmax(-1), reference[live].softmax(-1), reduction="sum")
        results.append((kl, reference + 0))
    assert results[0][0] > 0.1
    assert_close(*results)


@pytest.mark.parametrize("case", ["shared", "NumPy's", "no room"])
def test_frozen_weights_that_are_overwritten_later_change_no_output(case, monkeypatch):
    if case == "no room":
        monkeypatch.setattr("sooner.transforms.dead_rows.free_memory", lambda device: 0)
    batch, results = padded_batch(), []
    for loop in both(States()):
        weights = list(loop.model.layers.requires_grad_(False).parameters())
        views = [w.numpy() if case == "NumPy's" else w.data for w in weights]
        loop.model.tokens.requires_grad_(True)
        loop.model.layers[0].norm.bias.requires_grad_(case == "no room")
        output = loop.model(*batch[:2])
        for view in views:
            view *= 2
        results.append(output.detach().cumsum(1))
    assert_close(*results)
    assert loop.run._runtime.pipeline.techniques[0]._folder.has_acted


def test_a_waiting_output_does_not_keep_an_old_cast_alive():
    batch, results = padded_batch(), []
    for methods in ([], [DeadRows(True), FrozenWeights(True)]):
        torch.manual_seed(0)
        loop = Loop(States(), *methods, prepare=lambda model: model.requires_grad_(False))
        for is_lowered in (True, False, True):
            with torch.autocast("cpu", enabled=is_lowered):
                loop.model.tokens.requires_grad_(True)
                output = loop.model(*batch[:2])
            if is_lowered:
                loop.model.layers[1].out.weight.data.neg_()
        results.append(output[batch[1]])
    assert_close(*results, atol=0.05, rtol=0.05)


def test_old_log_probabilities_are_those_of_their_own_time():
    def log_probs(model, tokens, live):
        return model(tokens, live).log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)

    batches, results = [padded_batch()[:2] for _ in range(4)], []
    for loop in both():
        results.append([])
        for batch, old in [(batch, log_probs(loop.model, *batch).detach()) for batch in batches]:
            ratio = (log_probs(loop.model, *batch) - old)[batch[1]]
            ratio.exp().mean().backward()
            loop.optimizer.step()
            results[-1].append(ratio.detach())
    assert results[0][-1].abs().mean() > 0.01
    assert_close(*results)


def test_a_batch_that_is_overwritten_after_the_call_changes_nothing():
    results = []
    for loop in both():
        torch.manual_seed(0)
        tokens, live, _ = padded_batch()
        output = loop.model(tokens, live).detach()
        tokens.fill_(1), live.fill_(True)
        results.append(output.cumsum(1))
    assert_close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_folded_too(mode):
    batch, seen = padded_batch(batch=16, length=12), []
    for loop in both():
        loop.step(0)
        loop.model.eval()
        with mode():
            evaluate = lambda loop=loop: LOSSES["tokens"](loop.model(*batch[:2]), *batch[1:])  # noqa: E731
            seen.append((evaluate(), multiplications(evaluate), loop.model(*batch[:2])))
    (loss, plain, output), (our_loss, ours, our_output) = seen
    assert_close((our_loss, our_output + 0), (loss, output))
    assert ours < 0.6 * plain


@pytest.mark.parametrize("loss", ["tokens", "everything"])
@pytest.mark.parametrize("reentrant", [None, False])
def test_with_dropout_the_gradient_is_that_of_the_loss(loss, reentrant):
    model, batch = Transformer(p=0.3, reentrant=reentrant).double(), padded_batch()
    direction = torch.randn_like(model.tokens.weight)

    def at(distance):
        loop = Loop(model, DeadRows(True))
        loop.model.tokens.weight.data += distance * direction
        torch.manual_seed(0)
        return loop.gradients(batch, loss)

    here = at(0)
    slope = (at(1e-7)["loss"] - here["loss"]).item() / 1e-7
    assert slope == pytest.approx((here["tokens.weight"] * direction).sum().item(), rel=1e-4)


@pytest.mark.parametrize("loss", ["tokens", "gathered", "everything"])
def test_gradients_can_be_differentiated(loss):
    batch, results = padded_batch(), []
    for loop in both(Transformer(is_written=True).double()):
        value = LOSSES[loss](loop.model(*batch[:2]), *batch[1:])
        (first,) = torch.autograd.grad(value, loop.model.tokens.weight, create_graph=True)
        weights = loop.model.layers[0].out.weight, loop.model.head.weight
        results.append(torch.autograd.grad(first.square().sum(), weights))
    assert_close(*results)


@pytest.mark.parametrize("loss", ["first", "mean", "everything"])
@pytest.mark.parametrize("kind", [Transformer, States])
def test_an_output_has_its_gradient_even_if_asked_after_the_loss(kind, loss):
    batch, results = padded_batch(), []
    loss = "tokens" if (kind, loss) == (Transformer, "first") else loss
    for loop in both(kind().double()):
        output = loop.model(*batch[:2])
        value = LOSSES[loss](output, *batch[1:])
        (asked,) = torch.autograd.grad(value, output, retain_graph=True)
        output.register_hook(lambda gradient: 2 * gradient)
        output.retain_grad()
        value.backward()
        results.append((asked, output.grad, loop.model.tokens.weight.grad))
    assert_close(*results)


def test_hooks_see_the_usual_shapes_and_values():
    results = []
    for loop in both():
        loop.step(0)
        results.append(seen := [])
        first, second = loop.model.layers
        first.register_forward_hook(lambda _, args, y, seen=seen: seen.append(y))
        second.out.register_forward_hook(lambda _, args, y, seen=seen: seen.append(y.detach()))
        loop.step(1)
    assert "`out` has a hook" in loop.detail
    assert_close([tensor + 0 for tensor in results[1]], results[0])


def test_the_report_says_why_a_model_runs_plain():
    class Smoothed(Tagger):
        def forward(self, tokens, live):
            return self.layers[0](self.tokens(tokens), live)

    loop = Loop(Smoothed(["smoothed"]), DeadRows("untimed"))
    for index in range(3):
        loop.step(index, "mean")
    assert not loop.run.applied
    assert "`layers.0` ran plain" in loop.detail
    loop = Loop(Transformer(), DeadRows())
    loop.step(0)
    assert loop.detail == "the model's blocks are too small to repay it"


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_quantized_layer_counts_towards_the_size_of_its_block(is_quantized, monkeypatch):
    class Quantized(nn.Linear):
        def forward(self, x):  # like a quantized layer's, no operator of it is a known product
            return (x[..., None, :] * self.weight).sum(-1)

    model, layer = Transformer(), Quantized if is_quantized else nn.Linear
    for block in model.layers:
        block.wide = nn.Sequential(layer(WIDTH, 4096, False), layer(4096, WIDTH, False))
    torch.manual_seed(0)
    work = padded_batch()[0].numel() * 2 * WIDTH * 4096
    monkeypatch.setitem(dead_rows._OVERHEAD, "cpu", work / 8)
    loop = Loop(model, DeadRows())
    loop.step(0)
    assert loop.detail == "2 blocks"


def test_the_report_says_why_only_the_head_is_left_to_wait(monkeypatch):
    monkeypatch.setitem(dead_rows._LEAST_LOGITS, "cpu", 1)
    loop = Loop(Transformer(), DeadRows())
    loop.step(0)
    assert loop.detail == "the head alone, since the model's blocks are too small to repay it"


HEADS = {
    "capped": lambda y: (y / 3).tanh() * 3,
    "biased": lambda y: y.float().double() + torch.arange(CLASSES),
    "turned": lambda y: y.transpose(0, 2).transpose(0, 2),
}


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("loss", ["shifted", "classes first", "weighted", "gathered", "per token"])
def test_logits_exist_a_block_of_rows_at_a_time(loss, is_trained, monkeypatch):
    monkeypatch.setitem(sweep._IN_A_BLOCK, "cpu", 1)
    monkeypatch.setitem(sweep._IN_A_SLICE, "cpu", 3 * CLASSES)
    model, batch = Transformer().double(), padded_batch(batch=8, length=12)
    model.head.requires_grad_(is_trained)
    plain, ours = both(model)
    for head in HEADS.values():

        def changed(y, *rest, head=head):
            return LOSSES[loss](head(y), *rest)

        assert_close(
            ours.gradients(batch, changed), plain.gradients(batch, changed), atol=1e-5, rtol=1e-5
        )
        seen = products(functools.partial(ours.gradients, batch, changed))
        sides = {side for own in seen if CLASSES in own for side in own}
        assert max(sides - {CLASSES}) <= WIDTH < batch[1].sum()


@pytest.mark.parametrize("loss", ["shifted", "classes first", "weighted", "gathered", "per token"])
def test_few_logits_in_float32_need_no_sweep(loss, monkeypatch):
    monkeypatch.setattr(sweep, "_Sweep", None)
    (plain, ours), batch = both(Transformer()), padded_batch()
    assert_close(
        ours.gradients(batch, LOSSES[loss]),
        plain.gradients(batch, LOSSES[loss]),
        atol=1e-4,
        rtol=1e-4,
    )
    ours.step(0)
    assert "the head ran on the rows that were read" in ours.detail


def test_under_autocast_the_results_have_plains_types():
    batch, results = padded_batch(), []
    for loop in both(Transformer()):
        with torch.autocast("cpu", torch.bfloat16):
            output = loop.model(*batch[:2])
            loss = LOSSES["tokens"](output, *batch[1:])
        gradient = torch.autograd.grad(loss, loop.model.head.weight)
        results.append((loss, gradient, output.log_softmax(-1).amax(-1), output.cumsum(0)))
    assert_close(*results, atol=0.04, rtol=0.03)


def test_a_loss_that_the_loop_keeps_holds_no_copy_of_the_weights():
    loop, batch = Loop(Transformer(), DeadRows(True)), padded_batch()
    loop.step(0)
    gc.disable()
    try:
        output = loop.model(*batch[:2])
        head = output.promise._head
        references = [weakref.ref(head.weights[0]), weakref.ref(head.hidden.promise.tape)]
        (loss := LOSSES["tokens"](output, *batch[1:])).backward()
        del output, head
        assert loss.grad_fn is not None
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("first", ["with gradients", "without"])
@pytest.mark.parametrize("second", ["with gradients", "without"])
def test_a_pass_from_the_same_random_state_gets_the_same_dropout(first, second):
    loop = Loop(Transformer(p=0.3).double(), DeadRows(True), Attention("matmul"))
    loop.step(0)
    for loss in ("tokens", "everything", "tokens"):  # the second changes the loop's habits
        batch, outputs = padded_batch(), []
        state = torch.get_rng_state()
        for mode in (first, second):
            torch.set_rng_state(state)
            with torch.set_grad_enabled(mode == "with gradients"):
                output = loop.model(*batch[:2])
                outputs.append(output[batch[1]] + 0)
                LOSSES[loss](output, *batch[1:])
        assert_close(*outputs)
    assert "of the last batch's rows ran" in loop.detail


def test_a_gradient_cache_repeats_its_passes_inside_the_backward_pass():
    loop = Loop(States(p=0.3).double(), DeadRows(True), Attention("matmul"))
    loop.step(0, "mean")
    batch, state, repeated = padded_batch(), torch.get_rng_state(), []
    with torch.no_grad():
        cached = loop.model(*batch[:2]) + 0

    @torch.enable_grad()
    def repeat(gradient):
        torch.set_rng_state(state)
        repeated.append(loop.model(*batch[:2]))
        repeated[0].backward(gradient)

    cached.requires_grad_().register_hook(repeat)
    cached.sum().backward()
    assert_close(repeated[0], cached)


def test_padding_is_computed_without_touching_the_loops_generator():
    """Another thread may be drawing from it."""
    seen = []

    class Peeking(nn.Dropout):
        def forward(self, x):
            seen.append(torch.initial_seed())
            return super().forward(x)

    model = States(p=0.3)
    for layer in model.layers:
        layer.wide.append(Peeking(0.1))
    torch.manual_seed(1234)
    output = Loop(model, DeadRows(True)).model(*padded_batch()[:2])
    state = torch.get_rng_state()
    assert type(output) is StandIn
    output.cumsum(1)
    assert set(seen) == {1234}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_resumed_run_draws_the_same_dropout_masks():
    model = Transformer(p=0.2)
    first, second = (Loop(model, DeadRows("untimed")) for _ in range(2))
    for index, loss in enumerate(["tokens", "tokens", "everything"]):
        first.step(index, loss)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    for loop in (first, second):
        loop.step(3)
    assert_same(weights_of(second.model), weights_of(first.model))


def _compile_in_place(model):
    for layer in model.layers:
        layer.compile(backend="aot_eager", dynamic=True, fullgraph=True)
    return model


def _compile_each(model):
    model.layers = nn.ModuleList(
        torch.compile(m, backend="aot_eager", dynamic=True) for m in model.layers
    )
    return model


@pytest.mark.parametrize("prepare", [_compile_in_place, _compile_each, None])
def test_compiled_blocks_get_folded_batches(prepare, monkeypatch):
    model, batch = Transformer(), padded_batch(batch=16, length=12)
    if prepare is None:
        use_cheap_compiler(monkeypatch.setattr)
        ours = Loop(model, DeadRows(True), Compile("blocks"))
    else:
        ours = Loop(model, DeadRows(True), prepare=prepare)
    plain = Loop(model)
    assert_close(*(list(loop.gradients(batch).values()) for loop in (plain, ours)))
    output = ours.model(*batch[:2])
    assert any("Compiled" in node.name() for node in nodes_behind([output]))
    counts = [multiplications(functools.partial(loop.gradients, batch)) for loop in (plain, ours)]
    assert counts[1] < 0.6 * counts[0]


def _sharded(model):
    for module in (*model.layers, model):
        fully_shard(module)
    return model


def _on_a_rank(rank):
    """One rank has no padding at first, and one reads its padding alone."""
    results = []
    for reentrant in (None, False):
        torch.manual_seed(0)
        for loop in both(Transformer(reentrant=reentrant), prepare=_sharded):
            for index, loss in enumerate(["tokens", "tokens", "everything" if rank else "tokens"]):
                torch.manual_seed(2 * index + rank)
                batch = padded_batch("none" if index == rank else "right")
                batch = with_prefixes(batch, random.Random(index))
                loop.model.zero_grad()
                LOSSES[loss](loop.model(*batch[:2]), *batch[1:]).backward()
                loop.optimizer.step()
            results.append(parameters_in(loop.model))
        results.append(loop.detail)
    return results


def test_under_fsdp2_each_rank_folds_its_own_batch(tmp_path):
    for results in on_two_ranks(_on_a_rank, tmp_path):
        for plain, ours, detail in (results[:3], results[3:]):
            assert "of the last batch's rows ran" in detail
            assert_close(ours, plain)
