"""Checkpoints are skipped where the activations fit, and the backward pass ends where it can."""

import pytest
import torch
from support import DEVICE, assert_same, weights_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import sooner
from sooner.hardware import devices as hardware
from sooner.methods import FrozenPrefix, KeptActivations
from sooner.transforms import kept_activations

RUNS = []


class Block(nn.Linear):
    def forward(self, x):
        RUNS.append(self)
        return super().forward(x).tanh()


class Model(nn.Module):
    def __init__(self, reentrant=False, frozen=0):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.reentrant = nn.Embedding(9, 32), reentrant
        self.blocks = nn.ModuleList(Block(32, 32) for _ in range(4))
        self.blocks[:frozen].requires_grad_(False)
        if frozen:  # as Hugging Face's models do for checkpointing
            self.table.requires_grad_(False)
            self.table.register_forward_hook(lambda *args: args[2].requires_grad_())

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x.square().mean()


class Loop:
    def __init__(self, model, *methods):
        self.model = self.forward = model.to(DEVICE)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.5)
        self.run = sooner.boost(model, self.optimizer, "O0", methods=methods, total_steps=99)
        self.step()

    def step(self, length=8):
        """Returns how many blocks ran."""
        RUNS.clear()
        self.forward(torch.arange(4 * length, device=DEVICE).view(4, -1) % 9).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return len(RUNS)


@pytest.fixture
def memory(monkeypatch):
    free = [1 << 20]
    monkeypatch.setattr(kept_activations, "free_memory", lambda device: free[0])
    return free


def test_checkpoints_are_skipped_and_the_weights_are_the_same():
    plain, ours = Loop(Model()), Loop(Model(), KeptActivations("untimed"))
    assert (plain.step(), ours.step()) == (8, 4)
    assert_same(weights_of(ours.model), weights_of(plain.model))
    ours.run.remove()
    assert ours.step() == 8


def test_the_estimate_is_a_close_bound_for_what_a_pass_without_checkpoints_holds():
    Loop(Model(), method := KeptActivations("untimed"))
    held = 5 * (4 * 8 * 32 * 4)
    assert held < method._bytes < 2.1 * held


def test_a_longer_batch_or_less_memory_brings_them_back(memory):
    loop = Loop(Model(), KeptActivations("untimed"))
    assert [loop.step(length) for length in (8, 64, 8)] == [4, 8, 4]
    memory[0] = 50_000
    assert (loop.step(), loop.run.applied) == (8, ["kept_activations"])


def test_it_stays_off_where_the_activations_do_not_fit(memory):
    memory[0] = 50_000
    loop = Loop(Model(), KeptActivations())
    assert loop.step() == 8
    assert "too much to spare" in loop.run.report()


def test_a_pass_that_runs_out_of_memory_is_repeated_with_checkpoints():
    plain, ours = Loop(Model()), Loop(Model(), KeptActivations("untimed"))
    errors = [torch.OutOfMemoryError("out of memory")]

    def fail(*_):
        if errors:
            raise errors.pop()

    ours.model.blocks[2].register_forward_pre_hook(fail)
    for loop in (plain, ours):
        assert [loop.step(), loop.step()][1] == 8
    assert ours.run.applied == []
    assert_same(weights_of(ours.model), weights_of(plain.model))


def test_they_come_back_for_good_when_the_allocator_has_to_retry(monkeypatch):
    loop = Loop(Model(), KeptActivations("untimed"))
    monkeypatch.setattr(KeptActivations, "_count_retries", lambda self: 10**9)
    assert [loop.step(), loop.step()] == [4, 8]
    assert "ran short of memory" in loop.run.report()


def test_a_checkpoint_around_the_model_still_works():
    loops = Loop(Model()), Loop(Model(), KeptActivations("untimed"))
    for loop in loops:
        loop.forward = lambda x, model=loop.model: checkpoint(model, x, use_reentrant=False)
        loop.step()
        loop.step()
    assert_same(*(weights_of(loop.model) for loop in loops))
    assert "checkpoints the whole model" in loops[1].run.report()


def test_reentrant_checkpoints_stay():
    loop = Loop(Model(True, frozen=2), KeptActivations("untimed"), FrozenPrefix("untimed"))
    assert loop.step() == 8
    assert "use_reentrant=False" in loop.run.report()


@pytest.mark.parametrize(
    ("limit", "statistic"), [("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")]
)
def test_free_memory_heeds_a_containers_limit(limit, statistic, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / limit).with_name("memory.stat").write_text(f"file 5000\n{statistic} 300\n")
    (tmp_path / limit).write_text("1000\n")
    assert hardware.free_memory(torch.device("cpu")) == 700
    (tmp_path / limit).write_text("max\n")
    assert hardware.free_memory(torch.device("cpu")) > 1 << 20


def test_the_backward_pass_ends_at_the_first_trained_layer():
    plain, ours = Loop(Model(frozen=3)), Loop(Model(frozen=3), FrozenPrefix("untimed"))
    assert (plain.step(), ours.step()) == (8, 5)
    assert "75% of the arithmetic" in ours.run.report()
    assert_same(weights_of(ours.model), weights_of(plain.model))


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("way", ["keeps", "hooks", "hooks a block"])
def test_a_loop_that_reads_the_embeddings_gradient_gets_it(way, is_late):
    model, seen = Model(frozen=3), []

    def watch(module, args, output):
        if way == "keeps":
            seen.append(output)
        else:
            output.register_hook(seen.append)

    layer = model.blocks[0] if way == "hooks a block" else model.table
    if not is_late:
        layer.register_forward_hook(watch)
    loop = Loop(model, FrozenPrefix("untimed"))
    if is_late:
        layer.register_forward_hook(watch)
    seen.clear()
    loop.step()
    assert (seen[0].grad if way == "keeps" else seen[0]).any()
