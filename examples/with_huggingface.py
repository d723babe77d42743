"""MNIST digits under Hugging Face's Trainer: python examples/with_huggingface.py"""

import tempfile

import digits
import torch
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

from sooner.integrations import HuggingFaceCallback

torch.manual_seed(0)
sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
model = ResNetForImageClassification(ResNetConfig(num_channels=1, num_labels=10, **sizes))
samples = [{"pixel_values": x, "labels": y} for x, y in digits.train_set()]

boost = HuggingFaceCallback("fast")
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=64, learning_rate=0.01, num_train_epochs=2
    )
    Trainer(model, arguments, train_dataset=samples, callbacks=[boost]).train()

print(boost.run.report())
model.register_forward_hook(lambda module, inputs, output: output.logits)
digits.print_accuracy(model)
