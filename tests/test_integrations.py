"""Accelerate, Lightning and Hugging Face's Trainer, beside the bare loop with the same recipe."""

import functools
import gc
import os
import re
import runpy
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from contract import batch
from networks import small_resnet
from support import accumulating, assert_same, on_ranks, parameters_in, pinned, sgd
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import sooner
from benchmarks.peers import import_peer
from sooner import integrations
from sooner.errors import ConfigError, SoonerWarning

lightning, transformers = import_peer("lightning"), import_peer("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*pin_memory")

STEPS, WINDOW, CLIP = 6, 2, 0.5
_FREEZING = {"param_groups": 3, "freeze_type": 0, "freeze_p": 0.3}
RECIPES = {
    "O1": {"level": "O1", "config": {"grad_freeze": _FREEZING}, "example": batch(0)[0]},
    "fast": {"level": "fast", "config": {**pinned(channels_last=True), "muon": {}, "resizing": {}}},
}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = small_resnet()

    def forward(self, x, labels=None):
        logits = self.network(x)
        return logits if labels is None else {"loss": F.cross_entropy(logits, labels)}


def batches():
    """This rank's."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    pairs = (batch(100 * rank + index) for index in range(STEPS * WINDOW))
    return [{"x": F.interpolate(x, 16), "labels": y} for x, y in pairs]


def optimizers(model, changes):
    """`changes` gets the names of the tensors that each update moves."""
    optimizer, before = sgd(model), {}

    def remember(*_):
        before.update(parameters_in(model))

    def compare(*_):
        changes.append([n for n, p in model.named_parameters() if not p.equal(before[n])])

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(compare)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def bare(recipe, folder, resume, changes):
    model = Classifier()
    optimizer, scheduler = optimizers(model, changes)
    sooner.boost(model, optimizer, total_steps=STEPS, **recipe)
    network = DistributedDataParallel(model) if dist.is_initialized() else model
    for count, inputs in enumerate(batches(), 1):
        (network(**inputs)["loss"] / WINDOW).backward()
        if count % WINDOW == 0:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model


def with_accelerate(recipe, folder, resume, changes):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW), Classifier()
    optimizer, scheduler = optimizers(model, changes)
    boosts_first = recipe["level"] == "O1"
    if boosts_first:
        sooner.boost(model, optimizer, total_steps=STEPS, **recipe)
    network, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(scheduler)
    if not boosts_first:
        sooner.boost(network, optimizer, total_steps=STEPS, **recipe)
    if resume:
        accelerator.load_state(folder)
    for count, inputs in list(enumerate(batches(), 1))[3 * WINDOW * resume :]:
        with accelerator.accumulate(network):
            accelerator.backward(network(**inputs)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(network.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
        if count == 3 * WINDOW:
            accelerator.save_state(folder)
    return model


def with_huggingface(recipe, folder, resume, changes):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(batches(), collate_fn=lambda one: one[0])

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        gradient_accumulation_steps=WINDOW,
        max_grad_norm=CLIP,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
    )
    model, callbacks = Classifier(), [integrations.HuggingFaceCallback(**recipe)]
    trainer = Trainer(model, arguments, optimizers=optimizers(model, changes), callbacks=callbacks)
    trainer.train(str(folder / "checkpoint-3") if resume else None)
    return model


def with_lightning(recipe, folder, resume, changes):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.classifier = Classifier()

        def training_step(self, inputs):
            return self.classifier(**inputs)["loss"]

        def train_dataloader(self):
            first = self.current_epoch * 3 * WINDOW
            return DataLoader(batches()[first : first + 3 * WINDOW], batch_size=None)

        def configure_optimizers(self):
            optimizer, scheduler = optimizers(self.classifier, changes)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{epoch}", save_top_k=-1, enable_version_counter=False
    )
    module, trainer = (
        Module(),
        lightning.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size() if dist.is_initialized() else 1,
            max_epochs=2,
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            accumulate_grad_batches=WINDOW,
            gradient_clip_val=CLIP,
            callbacks=[integrations.LightningCallback(**recipe), saver],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ),
    )
    trainer.fit(module, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return module.classifier


def test_the_gain_and_the_plan_reach_the_trainers_loggers(tmp_path):
    logged, options = [], {"config": pinned(channels_last=True)}

    class Board(transformers.integrations.TensorBoardCallback):
        def __init__(self):
            self.tb_writer = None

        def on_train_begin(self, *_, **__):
            pass

        def on_log(self, *_, logs, **__):
            logged.append(logs)

    class Module(lightning.LightningModule):
        def training_step(self, inputs):
            return self.classifier(**inputs)["loss"]

        def configure_optimizers(self):
            return sgd(self)

    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=9, use_cpu=True)
    callbacks = [Board(), integrations.HuggingFaceCallback(**options)]
    trainer = transformers.Trainer(Classifier(), arguments, callbacks=callbacks)
    trainer.get_train_dataloader = lambda: DataLoader(batches(), collate_fn=lambda one: one[0])
    trainer.train()
    assert "train_runtime" in trainer.state.log_history[-1]
    module, logger = Module(), lightning.pytorch.loggers.CSVLogger(tmp_path)
    module.classifier, logger.log_metrics = Classifier(), lambda logs, step: logged.append(logs)
    callbacks = [integrations.LightningCallback(**options)]
    trainer = lightning.Trainer(max_steps=9, logger=logger, callbacks=callbacks, accelerator="cpu")
    trainer.fit(module, DataLoader(batches(), batch_size=None))
    ours = [logs for logs in logged if "sooner/applied/channels_last" in logs]
    assert len(ours) == 2


FRAMEWORKS = {f.__name__: f for f in (with_accelerate, with_huggingface, with_lightning)}


def _train_all(folder, rank):
    if dist.is_initialized():
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2")
        os.environ.update(
            sizes, RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="test"
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")
        # On several CPU workers, transformers 5.17 loads onto "cpu:0", which torch does not know.
        torch.serialization.register_package(
            99, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
        )
    results = {}
    for recipe in RECIPES:
        for name, train in {"bare": bare, **FRAMEWORKS}.items():
            for resume in (False, True)[: 1 + (name != "bare")]:
                changes = []
                model = train(RECIPES[recipe], folder / f"{recipe}-{name}", resume, changes)
                results[recipe, name, resume] = parameters_in(model), [sorted(c) for c in changes]
                if dist.is_initialized():
                    dist.barrier()
    return results


@pytest.fixture(scope="module", params=[1, 2])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    if request.param == 1:
        return [_train_all(folder, 0)]
    return on_ranks(functools.partial(_train_all, folder), 2, folder)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_same_weights_as_the_bare_loop_and_an_exact_resume(ranks, recipe, framework):
    expected, expected_changes = ranks[0][recipe, "bare", False]
    for results in ranks:
        weights, changes = results[recipe, framework, False]
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)
        assert_same(weights, ranks[0][recipe, framework, False][0])
        assert_same(results[recipe, framework, True][0], weights)
        if recipe == "O1":
            assert changes == expected_changes
            assert len({len(names) for names in changes}) == 3


def test_the_trainers_own_accumulation_and_clipping_are_not_applied_twice(tmp_path):
    doubled = {"level": "O0", "config": accumulating(3), "clip_norm": 1e-3}
    with pytest.warns(SoonerWarning, match="the trainer does that itself"):
        model = with_huggingface(doubled, tmp_path, False, [])
    torch.testing.assert_close(
        parameters_in(model), parameters_in(bare({"level": "O0"}, None, False, []))
    )


def test_the_models_of_earlier_trials_are_let_go(tmp_path):
    built = []

    def model_init():
        built.append(weakref.ref(model := Classifier()))
        return model

    trainer = transformers.Trainer(
        args=transformers.TrainingArguments(
            str(tmp_path), max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True
        ),
        model_init=model_init,
        train_dataset=[{"x": x, "labels": y} for x, y in zip(*batch(0), strict=True)],
        callbacks=[integrations.HuggingFaceCallback(**RECIPES["O1"])],
    )
    for _ in range(3):
        trainer.train()
    gc.collect()
    assert [model() is not None for model in built] == [False, False, False, True]


class Module(lightning.LightningModule, Classifier):
    def training_step(self, inputs):
        self.log("loss", loss := self(**inputs)["loss"])
        return loss

    def forward(self, **inputs):
        return Classifier.forward(self, **inputs)

    def configure_optimizers(self):
        return sgd(self)


QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)


def test_beside_early_stopping_a_trainers_length_is_only_a_cap(tmp_path):
    first, second = integrations.LightningCallback("O0"), integrations.HuggingFaceCallback("O0")
    callbacks = [first, lightning.pytorch.callbacks.EarlyStopping("loss")]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, max_epochs=1, **QUIET)
    trainer.fit(Module(), DataLoader(batches()[:2], batch_size=None))

    class EarlyStoppingByHand(transformers.TrainerCallback):
        pass

    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=2, use_cpu=True)
    data = {"train_dataset": batches()[:1], "data_collator": lambda one: one[0]}
    callbacks = [second, EarlyStoppingByHand()]
    transformers.Trainer(Classifier(), arguments, callbacks=callbacks, **data).train()
    for callback in (first, second):
        assert (callback.run.updates, callback.run._runtime.budget.total_steps) == (2, None)


@pytest.mark.parametrize(("limit", "steps"), [("max_epochs", [3, 6]), ("max_steps", [1, 2])])
def test_a_second_fit_gets_the_steps_that_are_left(limit, steps):
    callback, module, seen = integrations.LightningCallback("O0"), Module(), []
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **{limit: 1}, **QUIET)
    for _ in range(2):
        trainer.fit(module, DataLoader(batches()[:3], batch_size=None))
        seen.append((callback.run.updates, callback.run._runtime.budget.total_steps))
        setattr(trainer.fit_loop.epoch_loop if limit == "max_steps" else trainer.fit_loop, limit, 3)
    assert seen == [(count, count) for count in steps]


@pytest.mark.parametrize("boosts_first", [False, True])
def test_accelerates_own_precision_wins(boosts_first):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), Classifier()
    optimizer = sgd(model)
    run = sooner.boost(model, optimizer) if boosts_first else None
    model, optimizer = accelerator.prepare(model, optimizer)
    run = run or sooner.boost(model, optimizer)
    model(batch(0)[0]).sum().backward()
    optimizer.step()
    AcceleratorState._reset_state(reset_partial_state=True)
    assert run.updates == 1
    assert "your own autocast" in run.as_dict()["methods"]["bfloat16"]["detail"]
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(batch(0)[0]).shape == (4, 10)


def test_a_prepared_optimizer_with_a_scaler_keeps_its_run():
    Accelerator(cpu=True)
    model, scaler = Classifier(), torch.amp.GradScaler("cpu", 2.0)
    optimizer = AcceleratedOptimizer(sgd(model), scaler=scaler)
    run = sooner.boost(model, optimizer, "O0")
    for _ in range(2):
        scaler.scale(model(batch(0)[0]).sum()).backward()
        optimizer.step()
    assert run.updates == 2


def test_bad_arguments_and_missing_extras(monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'clip_norm'"):
        integrations.LightningCallback(clip=1)
    with pytest.raises(ConfigError, match="Unknown level"):
        integrations.HuggingFaceCallback("fats")
    monkeypatch.delitem(sys.modules, "sooner.integrations.huggingface")
    monkeypatch.delitem(sys.modules, "sooner.integrations.huggingface_last_moment")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r'pip install "sooner\[huggingface\]"'):
        integrations.HuggingFaceCallback()


@pytest.mark.parametrize(
    ("change", "name"), [({"deepspeed": "zero.json"}, "DeepSpeed"), ({"_n_gpu": 2}, "DataParallel")]
)
def test_hugging_faces_unfit_set_ups_are_refused_by_name(change, name, tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    vars(arguments).update(change)  # this machine has neither, so the constructor would object
    with pytest.raises(ConfigError, match=name):
        integrations.HuggingFaceCallback().on_init_end(arguments, None, None, model=Classifier())


@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP"])
def test_lightnings_unfit_strategies_are_refused_by_name(name):
    kind = getattr(lightning.pytorch.strategies, f"{name}Strategy")
    trainer = types.SimpleNamespace(strategy=kind.__new__(kind))
    with pytest.raises(ConfigError, match=name):
        integrations.LightningCallback().setup(trainer, lightning.LightningModule(), "fit")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a model")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_refused_by_name():
    scripted = torch.jit.script(nn.Linear(2, 2))
    with pytest.raises(ConfigError, match="ScriptModule"):
        sooner.boost(scripted, sgd(scripted))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:FSDP")
def test_fsdp1_is_refused_by_name():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
        with pytest.raises(NotImplementedError, match="FSDP1"):
            sooner.boost(wrapped, sgd(wrapped))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_examples_learn(name, monkeypatch, capsys):
    examples = Path(__file__).parent.parent / "examples"
    monkeypatch.syspath_prepend(examples)
    runpy.run_path(str(examples / f"{name}.py"))
    output = capsys.readouterr().out
    assert re.search(r"applied +muon", output)
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 60
