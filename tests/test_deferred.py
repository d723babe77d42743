"""Deferred tensors give what plain ones give, and compute less."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from padded import (
    LAYERS,
    LOSSES,
    MASKED_LOSSES,
    PADDINGS,
    ROW_BY_ROW,
    VOCABULARY,
    WIDTH,
    Cube,
    Tagger,
    deferring,
    draw,
    padded_batch,
)
from torch import nn
from torch.testing import assert_close

from sooner.transforms.deferred import (
    Deferred,
    attention,
    blocks,
    hand_over,
    record,
    visibility,
)


def outcome(model, batch, loss="tokens", seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    output = model(*batch[:2])
    value = LOSSES[loss](output, *batch[1:])
    value.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert {type(gradient) for gradient in gradients.values()} == {torch.Tensor}
    return {"loss": value, "output": output.detach().cumsum(0), **gradients}


def assert_as_plain(model, batch, loss):
    expected = outcome(model, batch, loss)
    deferring(model)
    assert_close(outcome(model, batch, loss), expected, equal_nan=True)


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(visibility, "_LEAST_SAVING", 200)
    monkeypatch.setitem(blocks._ELEMENTS, "cpu", 60)


@pytest.mark.parametrize("seed", range(100))
def test_random_models_masks_and_losses_give_what_plain_gives(seed, small_groups):
    assert_as_plain(*draw(seed))


@pytest.mark.parametrize("padding", ["left", "empty row"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_gives_what_plain_gives(layer, padding):
    model = Tagger(["gelu", layer, "layer norm"]).double()
    assert_as_plain(model, padded_batch(padding), "tokens")


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_gives_what_plain_gives(loss, padding):
    assert_as_plain(Tagger().double(), padded_batch(padding), loss)


HEADS = {
    "plain": lambda y: y,
    "capped": lambda y: (y / 3).tanh() * 3,
    "cast": lambda y: y.float().double(),
}


@pytest.mark.parametrize("block", [1, 80])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("loss", ["tokens", "shifted", "smoothed", "weighted", "two losses"])
def test_logits_in_blocks_give_what_plain_gives(loss, head, block, monkeypatch):
    monkeypatch.setitem(blocks._ELEMENTS, "cpu", block)
    model = Tagger(["gelu"]).double()
    model.register_forward_hook(lambda _, args, y: HEADS[head](y))
    assert_as_plain(model, padded_batch("left"), loss)


@pytest.mark.parametrize("head", HEADS)
def test_large_logits_are_never_stored_and_stay_exact_after_the_update(head, monkeypatch):
    monkeypatch.setitem(blocks._ELEMENTS, "cpu", 2 * VOCABULARY)
    model, (tokens, live, labels), widths = Tagger().double(), padded_batch(), set()
    expected, ledger, add = HEADS[head](model(tokens, live)), deferring(model), record.Values.add
    monkeypatch.setattr(
        record.Values, "add", lambda *args: widths.add(args[2][0].shape[1]) or add(*args)
    )
    output = HEADS[head](model(tokens, live))
    LOSSES["tokens"](output, live, labels).backward()
    assert WIDTH in widths
    assert VOCABULARY not in widths
    ledger.close()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    assert_close(output[live], expected[live])


def share_computed(model, batch, loss):
    ledger = deferring(model)
    LOSSES[loss](model(*batch[:2]), *batch[1:]).backward()
    return ledger.work / ledger.whole_work


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("layer", ROW_BY_ROW)
def test_padding_is_left_out_in_both_passes(layer, reentrant):
    batch = padded_batch()
    share = share_computed(Tagger(["gelu", layer, "gelu"], 0.1, reentrant), batch, "tokens")
    assert 0 < share <= batch[1].float().mean() + 1e-6


@pytest.mark.parametrize("loss", sorted(MASKED_LOSSES.keys() - {"one by one"}))
def test_losses_that_mask_their_padding_do_not_read_it(loss):
    batch = padded_batch()
    assert 0 < share_computed(Tagger(), batch, loss) <= batch[1].float().mean() + 1e-6


def test_after_the_last_attention_only_the_rows_that_are_read_are_computed():
    model, (tokens, live, _) = Tagger(["fused", "gelu"]), padded_batch()
    ledger = deferring(model)
    model(tokens, live)[:, 0].sum().backward()
    before, after = (
        model.layers[0].triple.weight,
        (model.layers[1].linear.weight, model.head.weight),
    )
    assert ledger.work == live.sum() * before.numel() + len(live) * sum(map(torch.numel, after))


@pytest.mark.parametrize("seed", range(25))
def test_dropout_masks_do_not_depend_on_what_is_read_or_repeated(seed, small_groups):
    model, batch, loss = draw(seed, p=0.3)
    deferring(model)
    expected = outcome(model, batch, loss)
    model.reentrant = None
    torch.manual_seed(0)
    model.zero_grad()
    output = model(*batch[:2])
    assert_close(output.detach().cumsum(0), expected["output"], equal_nan=True)
    LOSSES[loss](output, *batch[1:]).backward()
    assert_close(model.tokens.weight.grad, expected["tokens.weight"], equal_nan=True)


@pytest.mark.parametrize("kernel", ["groups", "padded"])
@pytest.mark.parametrize("layer", ["fused, causal", "fused, learned", "written", "encoder"])
def test_with_dropout_the_gradient_is_that_of_the_loss(layer, kernel, monkeypatch, small_groups):
    if kernel == "padded":  # which is a GPU's
        monkeypatch.setattr(attention, "_is_grouped", lambda device: False)
    model, batch = Tagger(["gelu", layer], 0.3).double(), padded_batch("left")
    deferring(model)
    weight = model.tokens.weight
    direction, here = torch.randn_like(weight), outcome(model, batch)
    weight.data += 1e-7 * direction
    slope = (outcome(model, batch)["loss"] - here["loss"]).item() / 1e-7
    assert slope == pytest.approx((here["tokens.weight"] * direction).sum().item(), rel=1e-4)


@pytest.mark.parametrize("layer", ["gelu", "fused", "written"])
def test_dropout_has_the_mean_and_the_spread_of_torchs(layer):
    model = Tagger([layer], 0.3)
    tokens, live, _ = (tensor[1:2].expand(8000, -1) for tensor in padded_batch(length=4))
    plain = model(tokens, live)[:, 0]
    deferring(model)
    ours = model(tokens, live)[:, 0]
    assert ((ours.mean(0) - plain.mean(0)).abs() < 0.07 * plain.std(0)).all()
    assert_close(ours.std(0), plain.std(0), rtol=0.05, atol=0)


@pytest.mark.parametrize("layer", ["fused, learned", "written", "rms norm", "encoder"])
def test_gradients_can_be_differentiated(layer):
    model, (tokens, live, labels) = Tagger(["gelu", layer]).double(), padded_batch()

    def second_order():
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            loss = LOSSES["tokens"](model(tokens, live), live, labels)
            (first,) = torch.autograd.grad(loss, model.tokens.weight, create_graph=True)
            return torch.autograd.grad(first.square().sum(), model.layers[0].linear.weight)

    expected = second_order()
    deferring(model)
    assert_close(second_order(), expected)


@pytest.mark.parametrize("layer", ["fused, -1e4", "written", "encoder"])
def test_autocast_holds_for_rows_that_are_computed_after_its_block(layer):
    model, (tokens, live, labels) = Tagger(["gelu", layer, "layer norm"]), padded_batch()

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            output = model(tokens, live)
        loss = LOSSES["tokens"](output.float(), live, labels)
        return output, *torch.autograd.grad(loss, model.tokens.weight)

    expected = run()
    deferring(model)
    assert_close(run(), expected, atol=0.03, rtol=0.03)


def test_an_autocast_block_does_not_reach_rows_that_were_recorded_before_it():
    model, batch = Tagger(), padded_batch()
    expected = model(*batch[:2])
    deferring(model)
    outputs = model(*batch[:2]), model(*batch[:2])
    with torch.autocast("cpu", torch.bfloat16):
        read = outputs[0].cumsum(0), torch.tensor(outputs[1].tolist())
    assert_close(read, (expected.cumsum(0), expected))


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def write_through_numpy(y):
    y.detach().numpy()[0] = 7
    return y + 1


def in_inference_mode(y):
    with torch.inference_mode():
        return y[:, 1:].argmax(-1).sum(), y.detach().mT.cumsum(0)


def reshape_in_place(y):
    return y.detach().clone().transpose_(0, 1).unsqueeze_(0) + 1


def into_a_plain_tensor(y):
    total = torch.zeros(y.shape, dtype=y.dtype)
    total[1:] += y[1:]
    return total, torch.add(y.detach(), 1, out=torch.empty(0, dtype=y.dtype))


def set_data(y):
    y = y.detach()
    y.data = y * 2
    y.data.add_(1)
    first = y + 0
    y.data = torch.ones(3)
    return first, y + 0


def as_data_of_a_plain_tensor(y):
    plain = torch.zeros(3)
    plain.data = y[1:]
    plain.add_(1)
    return plain.clone(), y + 0


USES = {
    "as data": as_data_of_a_plain_tensor,
    "new tensors": lambda y: (
        torch.tensor([y.data[1, -1, 0]]),
        torch.asarray(y.detach(), copy=True),
    ),
    "numpy": lambda y: (y.detach().numpy(), np.asarray(y.detach()), y.numpy(force=True)),
    "list": lambda y: (y.tolist(), y[1, -1, 0].item(), int(y[1, -1].argmax())),
    "text": lambda y: [ord(c) for c in f"{y.detach()} {y[1, -1, 0]:.3f} {y[1]!r}"[:2000]],
    "pickle": lambda y: (pickle.loads(pickle.dumps(y)), through_a_file(y[1])),
    "copies": lambda y: (copy.deepcopy(y.detach()), copy.copy(y), torch.as_tensor(y), y.data),
    "dlpack": lambda y: torch.from_dlpack(y.detach()),
    "bits": lambda y: y.detach().view(torch.int64) >> 40,
    "parameter": lambda y: nn.Parameter(y.detach()) * 1,
    "facts": lambda y: (y.stride(), y.mT.is_contiguous(), y.requires_grad, len(y), y.is_leaf),
    "stack": lambda y: (torch.stack([y, y]), torch.cat([y, y.float()], -1), list(y)),
    "empty": lambda y: (y[:0] + 1, y[:, :0].sum(), y[..., :0].sum(-1)),
    "distribution": lambda y: torch.distributions.Categorical(logits=y).entropy(),
    "accuracy": lambda y: (y.topk(2)[1], y.max(-1)[1], (y.argmax(-1) == 3).float().mean()),
    "similarity": lambda y: F.normalize(y[:, 0]) @ F.normalize(y[:, -1]).T,
    "own function": Cube.apply,
    "vmap": torch.vmap(lambda row: row.sum(0) * 2),
    "compiled": lambda y: torch.compile(lambda y: y.softmax(-1).sum(1), backend="aot_eager")(y),
    "write through numpy": write_through_numpy,
    "inference mode": in_inference_mode,
    "reshape in place": reshape_in_place,
    "into a plain tensor": into_a_plain_tensor,
    "set data": set_data,
}


@pytest.mark.parametrize("use", USES)
def test_the_loop_can_do_with_an_output_what_it_does_with_any_tensor(use):
    model, (tokens, live, labels) = Tagger().double(), padded_batch()
    expected = USES[use](model(tokens, live))
    deferring(model)
    output = model(tokens, live)
    LOSSES["tokens"](output, live, labels).backward()
    assert isinstance(output, Deferred)
    assert_close(USES[use](output), expected)


def test_a_mistake_raises_what_it_raises_in_plain_pytorch():
    model, (tokens, live, labels) = Tagger(), padded_batch()
    mistakes = [
        lambda y: y + torch.ones(5),
        lambda y: y.mT.view(-1),
        lambda y: y @ torch.ones(11, 2, dtype=torch.float64),
        lambda y: F.cross_entropy(y.flatten(0, 1), labels.flatten() + 200),
        lambda y: F.cross_entropy(y.flatten(0, 1), labels[0]),
        lambda y: y[torch.tensor([99])],
        lambda y: y.numpy(),
    ]

    def errors():
        for mistake in mistakes:
            with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
                mistake(model(tokens, live))
            yield caught.type, str(caught.value)

    expected = list(errors())
    deferring(model)
    assert list(errors()) == expected


def test_nan_in_the_padding_of_an_input_spreads_as_it_does_in_plain_pytorch():
    model, (_, live, labels) = nn.Sequential(nn.Linear(3, 11)), padded_batch()
    deferring(model)
    x = torch.randn(*live.shape, 3).masked_fill(~live[..., None], torch.nan)
    LOSSES["tokens"](model(x), live, labels).backward()
    assert model[0].weight.grad.isnan().all()


def test_hooks_see_true_values_and_gradients():
    model, batch, seen = Tagger().double(), padded_batch(), []
    layer = model.layers[1]
    layer.register_forward_hook(lambda _, args, y: (y.retain_grad(), seen.append(y))[0])
    layer.linear.register_forward_hook(lambda _, args, y: seen.append(y.std()))
    layer.linear.register_full_backward_hook(lambda _, to_inputs, given: seen.extend(given))

    def watched():
        seen.clear()
        outcome(model, batch)
        return [*seen, seen[1].grad]

    expected = watched()
    deferring(model)
    assert_close(watched(), expected)


def test_pooled_outputs_are_handed_over_as_plain_tensors():
    model, batch = Tagger(), padded_batch()
    deferring(model)
    tokens = model(*batch[:2])
    assert type(hand_over({"logits": tokens[:, 0] * 2})["logits"]) is torch.Tensor
    assert hand_over({"logits": tokens})["logits"] is tokens


@pytest.mark.parametrize("copy_weights", [True, False])
def test_a_read_after_the_update_is_reported_unless_its_rows_are_there(copy_weights):
    model, (tokens, live, labels) = Tagger(), padded_batch()
    expected, ledger, reports = model(tokens, live), deferring(model), set()
    ledger.on_late_read = reports.add
    output = model(tokens, live)
    LOSSES["tokens"](output, live, labels).backward()
    ledger.close(torch.device("cpu") if copy_weights else None)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    right = output.argmax(-1) == expected.argmax(-1)
    assert right[live].all()
    assert (right & live).sum() == (right * live).sum() == live.sum()
    assert not reports
    assert torch.allclose(output, expected, atol=1e-5) == copy_weights
    assert reports == {copy_weights}
    assert_close(output[live], expected[live])


def test_checkpointing_still_frees_activations_and_nothing_outlives_the_output(monkeypatch):
    alive, add = [], record.Values.add

    def noting(self, rows, matrices):
        alive.extend(map(weakref.ref, matrices))
        add(self, rows, matrices)

    def held():
        return sum(matrix().numel() for matrix in alive if matrix() is not None)

    monkeypatch.setattr(record.Values, "add", noting)
    sizes, batch = {}, padded_batch()
    gc.disable()
    try:
        for reentrant in (None, False):
            model = Tagger(["encoder"] * 4, 0.1, reentrant)
            ledger = deferring(model)
            loss = LOSSES["tokens"](model(*batch[:2]), *batch[1:])
            sizes[reentrant] = held()
            loss.backward()
            assert (held(), len(ledger.weights)) == (0, 0)
    finally:
        gc.enable()
    assert sizes[False] < sizes[None] / 4
