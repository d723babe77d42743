"""LoRA on padded text ends where plain PyTorch ends, in each way of running the loop."""

import functools
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from padded import padded_batch
from support import assert_same, on_two_ranks, parameters_in, pinned
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import sooner
from benchmarks.fine_tuning import exactness
from benchmarks.peers import import_peer
from sooner import ft, integrations
from sooner.transforms.folding import examiner

lightning, transformers, peft = map(import_peer, ("lightning", "transformers", "peft"))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*pin_memory")

STEPS, WINDOW = 3, 2
LIMITS = {"max_steps": STEPS, "gradient_accumulation_steps": WINDOW, "save_strategy": "no"}
LIMITS |= {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 4}


def lora(layers=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=2, pad_token_id=0, **sizes)
    adapters = peft.LoraConfig(target_modules=layers or "all-linear", task_type="CAUSAL_LM")
    base = transformers.LlamaForCausalLM(config)
    if layers:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, adapters)
    return model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)


def batches():
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    names = ("input_ids", "attention_mask", "labels")
    drawn = (padded_batch(("right", "left")[index % 2]) for index in range(STEPS * WINDOW))
    return [dict(zip(names, batch, strict=True)) for batch in drawn]


def by_hand(config, folder, **ddp):
    model, optimizer = lora()
    network = DistributedDataParallel(model, **ddp) if dist.is_initialized() else model
    run = sooner.boost(network, optimizer, config=config)
    for count, inputs in enumerate(batches(), 1):
        network(**inputs).loss.backward()
        if count % WINDOW == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model, run


def with_accelerate(config, folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW)
    model, optimizer = accelerator.prepare(*lora())
    run = sooner.boost(model, optimizer, config=config)
    for inputs in batches():
        with accelerator.accumulate(model):
            accelerator.backward(model(**inputs).loss)
            optimizer.step()
            optimizer.zero_grad()
    return model, run


def with_trainer(config, folder):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(batches(), collate_fn=lambda one: one[0])

    (model, optimizer), callback = lora(), integrations.HuggingFaceCallback(config=config)
    arguments = transformers.TrainingArguments(str(folder), gradient_checkpointing=True, **LIMITS)
    Trainer(model, arguments, optimizers=(optimizer, None), callbacks=[callback]).train()
    return model, callback.run


def with_sft_trainer(config, folder):
    trl, tokenizers, datasets = map(import_peer, ("trl", "tokenizers", "datasets"))
    words = tokenizers.models.WordLevel({"pad": 0, "start": 1, "end": 2}, "pad")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )
    # On a CPU its loss reads the padding, so only the shared prompt can be left out.
    rows = [
        [3, 4, 5, *row[row > 0].tolist()] for inputs in batches() for row in inputs["input_ids"]
    ]
    (model, optimizer), callback = lora(), integrations.HuggingFaceCallback(config=config)
    trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), bf16=False, **LIMITS),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer,
        optimizers=(optimizer, None),
        callbacks=[callback],
    ).train()
    return model, callback.run


def with_lightning(config, folder):
    class Module(lightning.LightningModule):
        def training_step(self, inputs):
            output = self.model(**inputs)
            self.log("right", (output.logits.argmax(-1) == inputs["labels"]).sum().float())
            return output.loss

        def configure_optimizers(self):
            return optimizer

    module, callback = Module(), integrations.LightningCallback(config=config)
    module.model, optimizer = lora()
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=WINDOW,
        callbacks=[callback],
        **dict.fromkeys(quiet, False),
    ).fit(module, DataLoader(batches(), batch_size=None))
    return module.model, callback.run


def with_ft(config, folder):
    model, optimizer = lora()
    run = sooner.boost(model, optimizer, config=config)
    job = ft.Job(model, optimizer, DataLoader(batches(), batch_size=None), dir=folder)
    for step in job.steps(STEPS):
        with step:
            for inputs in step.batches:
                job.model(**inputs).loss.backward()
            step.commit()
        # The end of a job makes the methods plan anew.
        last = types.SimpleNamespace(applied=run.applied, as_dict=run.as_dict().copy)
    return model, last


def outcome(train, use, folder):
    model, run = train(pinned(dead_rows=use), folder / str(use))
    return parameters_in(model), run.applied, run.as_dict()["methods"]["dead_rows"]["detail"]


@pytest.mark.parametrize(
    "train", [by_hand, with_accelerate, with_trainer, with_sft_trainer, with_lightning, with_ft]
)
def test_one_process(train, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    (plain, *_), (ours, applied, detail) = (outcome(train, u, tmp_path) for u in (False, "untimed"))
    assert applied == ["dead_rows"], detail
    assert_close(ours, plain)
    assert all(weight.any() for name, weight in ours.items() if "lora_B" in name)


def _on_a_rank(folder, rank):
    trains = (by_hand, functools.partial(by_hand, find_unused_parameters=True), with_ft)
    outcomes = [
        [outcome(train, use, folder / str(index)) for use in (False, "untimed")]
        for index, train in enumerate(trains)
    ]
    return outcomes, _in_the_top_layer(by_hand, folder)


def test_two_ranks_with_other_padding(tmp_path):
    ranks = on_two_ranks(functools.partial(_on_a_rank, tmp_path), tmp_path)
    (first, second), in_the_top_layer = zip(*ranks, strict=True)
    for results in in_the_top_layer:
        _assert_nothing_changed(*results)
    for ((plain, *_), (ours, applied, detail)), (_, (theirs, *_)) in zip(
        first, second, strict=True
    ):
        assert applied == ["dead_rows"], detail
        assert_same(ours, theirs)
        assert_close(ours, plain)


BACKWARD_SAVERS = ["kept_activations", "frozen_prefix", "frozen_weights"]


def _in_the_top_layer(train, folder):
    """With checkpoints and 16-bit products, so that each of these methods has work to do."""
    usual, results = lora, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "lora", lambda: usual(r".*layers\.1\..*_proj"))
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        for use in (False, "untimed"):
            uses = dict.fromkeys(BACKWARD_SAVERS, use)
            config = pinned(bfloat16="products", dead_rows="untimed", **uses)
            model, run = train(config, folder / str(use))
            results.append((parameters_in(model), run.applied))
    return results


@pytest.mark.parametrize(
    "train", [with_accelerate, with_trainer, with_sft_trainer, with_lightning, with_ft]
)
def test_less_backward_work_and_fewer_casts_change_nothing(train, tmp_path):
    _assert_nothing_changed(*_in_the_top_layer(train, tmp_path))


def _assert_nothing_changed(plain, ours):
    assert set(BACKWARD_SAVERS) <= set(ours[1])
    assert_same(ours[0], plain[0])


def test_blocks_that_differ_only_in_their_index_are_examined_once(tmp_path, monkeypatch):
    monkeypatch.setattr(examiner, "examine", spy := mock.Mock(wraps=examiner.examine))
    by_hand(pinned(dead_rows="untimed"), tmp_path)
    assert spy.call_count == 1


def test_generate_is_unchanged(tmp_path):
    (model, run), inputs = by_hand(pinned(dead_rows="untimed"), tmp_path), batches()[1]
    del inputs["labels"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours = [model.train(mode).generate(**inputs, **options).logits for mode in (True, False)]
    run.remove()
    assert_same(ours, [model.generate(**inputs, **options).logits] * 2)


@pytest.mark.parametrize("side", exactness.SIDES)
@pytest.mark.parametrize("name", exactness.ZOO)
def test_the_zoos_text_models_are_exact_and_compute_less(name, side, options):
    seen = exactness.check(name, side, options)
    assert seen["applied"], seen["detail"]
    assert max(seen["loss_error"], seen["gradient_error"]) < exactness.TOLERANCE
    # The first two read their padding, Whisper's encoder has none, and T5's attention is whole.
    reads_more = name.startswith(("LSTM", "Mixtral", "Whisper", "T5"))
    assert seen["arithmetic"] < (1 if reads_more else seen["live"] + exactness.SLACK)
