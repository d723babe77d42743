"""Hugging Face's Trainer and Lightning end where they end without sooner."""

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.gpu.workloads import gpt2
from benchmarks.peers import import_peer
from sooner import integrations

lightning, transformers = import_peer("lightning"), import_peer("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*pin_memory")


def with_huggingface(model, rows, callbacks, is_scaled, folder):
    options = {"max_steps": 12, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        folder, fp16=is_scaled, save_strategy="no", report_to=[], disable_tqdm=True, **options
    )
    try:
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()
    finally:
        import_peer("accelerate.state").AcceleratorState._reset_state(True)


def with_lightning(model, rows, callbacks, is_scaled, folder):
    class Module(lightning.LightningModule):
        def training_step(self, inputs):
            assert inputs["labels"].is_cuda
            return self.network(**inputs).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    (module := Module()).network = model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"precision": "16-mixed" if is_scaled else None, "default_root_dir": folder}
    trainer = lightning.Trainer(devices=1, max_steps=12, callbacks=callbacks, **options, **quiet)
    trainer.fit(module, DataLoader(rows, 2))


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize(
    ("train", "callback"),
    [(with_huggingface, "HuggingFaceCallback"), (with_lightning, "LightningCallback")],
)
def test_a_trainer_on_the_device(train, callback, is_scaled, tmp_path):
    def final_loss(*callbacks):
        torch.manual_seed(0)
        workload = gpt2(toy=True)
        inputs = workload.batches[0][0]
        rows = [{key: value[index] for key, value in inputs.items()} for index in range(2)] * 12
        train(workload.model, rows, list(callbacks), is_scaled, tmp_path)
        return workload.model.cpu().eval()(**inputs).loss.item()

    boosting = getattr(integrations, callback)()
    assert final_loss(boosting) == pytest.approx(final_loss(), rel=0.02)
    assert (boosting.run.updates > 0, "fail" in boosting.run.report()) == (True, False)
