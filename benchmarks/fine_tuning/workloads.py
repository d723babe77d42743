"""Pretrained models, each with its examples and its usual settings."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from benchmarks.fine_tuning import held_out
from benchmarks.fine_tuning.examples import DECODER, ENCODER, Example, banking77, gsm8k
from benchmarks.peers import import_peer


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    examples: Callable[[Path, str], list[Example]]
    batch_size: int
    # The rows that are scored: taken off the training file, and from the test file.
    validation_rows: int
    test_rows: int | None
    # In the names of the parameters to which an expert gives a second learning rate.
    second_group: str | None = None
    # Otherwise the score is the loss.
    has_accuracy: bool = False


def _classifier() -> nn.Module:
    kind = import_peer("transformers").AutoModelForSequenceClassification
    return kind.from_pretrained(ENCODER, num_labels=77, dtype=torch.float32)


def _lora() -> nn.Module:
    kind, peft = import_peer("transformers").AutoModelForCausalLM, import_peer("peft")
    base = kind.from_pretrained(DECODER, dtype=torch.float32, use_cache=False)
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))


def lora_by_unsloth() -> nn.Module:
    """It needs an environment with Unsloth, which pins older releases of its libraries."""
    loader, options = (
        import_peer("unsloth").FastLanguageModel,
        {"use_gradient_checkpointing": False},
    )
    base, _ = loader.from_pretrained(DECODER, dtype=torch.float32, load_in_4bit=False, **options)
    return loader.get_peft_model(base, r=16, lora_alpha=8, **options)


WORKLOADS = {
    "minilm": Workload(_classifier, banking77, 32, 1000, None, "classifier", has_accuracy=True),
    "lora": Workload(_lora, gsm8k, 4, 24, 32, "lora_B"),
    "tagging": Workload(held_out.tagger, held_out.punctuation, 8, 8, 200, "classifier"),
    "t5": Workload(held_out.t5, held_out.named_classes, 16, 16, 400),
    "contrastive": Workload(held_out.SentenceEmbedder, banking77, 32, 32, 1600),
}
