"""Hugging Face's Trainer and Lightning save after a signal or a dead peer, and resume as usual."""

import os
import signal
import sys
import time

import chaos
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_same, parameters_in, pinned
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.peers import import_peer
from sooner import integrations
from sooner.errors import SoonerWarning
from sooner.ft import signals

lightning, transformers = import_peer("lightning"), import_peer("transformers")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*pin_memory"),
    pytest.mark.skipif(sys.platform == "win32", reason="it sends itself SIGTERM"),
]

# Three steps an epoch, of two batches each.
STEPS, BATCHES = 8, 6


def terminate():
    signal.raise_signal(signal.SIGTERM)


def terminate_and_hang():
    terminate()
    time.sleep(60)


def lose_peer():
    raise dist.DistNetworkError("Connection closed by peer")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _trap(module, fault):
    """`fault` is whether in training, the number of the pass, and what to do there."""
    passes = {True: 0, False: 0}

    def spring(module, _):
        passes[module.training] += 1
        if fault and fault[:2] == (module.training, passes[module.training]):
            fault[2]()

    module.register_forward_pre_hook(spring)


def _ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def with_huggingface(folder, fault=None, resumes=False, dropout=0.1, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes, **rates)
    model = transformers.BertForSequenceClassification(config)
    rows = [
        {"input_ids": torch.randint(9, (4,)), "labels": i % 2} for i in range(BATCHES * _ranks())
    ]
    _trap(model, fault)
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        learning_rate=0.01,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [integrations.HuggingFaceCallback(config=pinned(), **options)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:2], callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=resumes)
    return parameters_in(model)


def with_lightning(folder, fault=None, resumes=False, dropout=None, shards=False, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.Linear(3, 1)

        def configure_model(self):
            if shards:
                fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def training_step(self, rows):
            return F.mse_loss(self.network(rows[:, :3]), rows[:, 3:])

        def validation_step(self, rows):
            self.log("loss", self.training_step(rows), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            by_step, by_epoch = (torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9) for _ in "ab")
            return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]

    torch.manual_seed(0)
    module, rows = Module(), list(torch.randn(BATCHES, 4))
    _trap(module.network, fault)
    strategies = lightning.pytorch.strategies
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=_ranks(),
        strategy=strategies.ModelParallelStrategy(2, 1) if shards else "auto",
        max_steps=STEPS,
        accumulate_grad_batches=2,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        callbacks=[integrations.LightningCallback(config=pinned(), **options)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = StatefulDataLoader(rows), DataLoader(rows[:2])
    trainer.fit(module, *loaders, ckpt_path="last" if resumes else None)
    return parameters_in(module)


def saved_steps(folder):
    paths = (p / "meta.pt" if p.is_dir() else p for p in folder.glob("checkpoints/last*"))
    lasts = (torch.load(path, weights_only=True) for path in paths)
    names = (path.name for path in folder.glob("checkpoint-*"))
    return [last["global_step"] for last in lasts] + [int(n.partition("-")[2]) for n in names]


TRAINERS = pytest.mark.parametrize("train", [with_huggingface, with_lightning])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return {f: f(tmp_path_factory.mktemp("unbroken")) for f in (with_huggingface, with_lightning)}


@TRAINERS
@pytest.mark.parametrize(
    ("fault", "error", "steps"),
    [
        ((True, 8, terminate), SystemExit, [4]),
        ((True, 6, terminate), SystemExit, [3]),
        ((True, 9, terminate_and_hang), SystemExit, [4]),
        ((False, 1, terminate), SystemExit, [3]),
        ((True, 10, lose_peer), dist.DistError, [4]),
        ((True, 7, lose_peer), dist.DistError, [3]),
        ((False, 1, lose_peer), dist.DistError, [3]),
    ],
    ids=lambda value: f"{value[2].__name__}-{value[0]}-{value[1]}" if type(value) is tuple else "",
)
def test_the_usual_resume_ends_like_the_unbroken_run(
    tmp_path, monkeypatch, unbroken, train, fault, error, steps
):
    monkeypatch.setattr(signals, "_GRACE_SECONDS", 0.1 if fault[2] is terminate_and_hang else 60)
    with pytest.raises(error):
        train(tmp_path, fault)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert saved_steps(tmp_path) == steps
    assert_same(train(tmp_path, resumes=True), unbroken[train])


@TRAINERS
def test_other_errors_and_a_switched_off_callback_save_nothing(tmp_path, train):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, (True, 5, lambda: 1 / 0))
    with pytest.raises(dist.DistError):
        train(tmp_path, (True, 5, lose_peer), last_moment=False)
    assert not saved_steps(tmp_path)


@TRAINERS
def test_a_full_disk_leaves_no_checkpoint_and_hides_no_error(tmp_path, monkeypatch, train):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", full)
    with pytest.warns(SoonerWarning, match="step 2 could not"), pytest.raises(dist.DistError):
        train(tmp_path, (True, 5, lose_peer))
    assert not saved_steps(tmp_path)
    assert not list(tmp_path.rglob(".partial*"))


def test_the_users_own_handler_stays(tmp_path):
    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
    try:
        with_huggingface(tmp_path, (True, 3, terminate))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (seen, saved_steps(tmp_path)) == ([1], [STEPS])


def test_lightning_keeps_another_runs_last_checkpoint(tmp_path):
    for number in (3, 5):
        with pytest.raises(dist.DistError):
            with_lightning(tmp_path, (True, number, lose_peer))
    assert sorted(saved_steps(tmp_path)) == [1, 2]


def _rank(train, folder, rank, port, options):
    chaos.become_worker(folder, rank, 2, port)
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo")
    fault = options.pop("fault", None)
    weights = train(folder, fault if rank == 0 else None, dropout=0.0, **options)
    torch.save(weights, folder / f"result-{rank}.pt")


def _on_two_ranks(train, folder, **options):
    folder.mkdir(exist_ok=True)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = [
        chaos.quick_processes().Process(target=_rank, args=(train, folder, r, store.port, options))
        for r in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(200)
        rank.kill()
    return chaos.Outcome(folder, 2, [rank.exitcode for rank in ranks])


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("train", "action", "options"),
    [
        *(
            (t, action, {})
            for t in (with_huggingface, with_lightning)
            for action in (die, terminate)
        ),
        (with_lightning, terminate, {"shards": True}),
    ],
)
def test_rank_0_is_lost_and_no_step(tmp_path, train, action, options):
    folder = tmp_path / "broken"
    outcome = _on_two_ranks(
        train, folder, fault=(True, 9 if action is die else 8, action), **options
    )
    assert all(outcome.statuses)
    assert saved_steps(folder) == [4], outcome.stderr()
    resumed = _on_two_ranks(train, folder, resumes=True, **options).results()
    assert_same(resumed, _on_two_ranks(train, tmp_path / "unbroken", **options).results())
