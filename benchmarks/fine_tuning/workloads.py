"""Models, each with its examples and its usual settings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.fine_tuning import held_out, preferences, recommender
from benchmarks.fine_tuning.examples import DECODER, ENCODER, Batch, banking77, gsm8k, padded
from benchmarks.peers import import_peer

_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def _own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)["loss"]


@dataclass(frozen=True)
class Workload:
    # With `has_frozen_base`, it takes the type of the frozen weights.
    model: Callable[..., nn.Module]
    examples: Callable[[Path, str], list[Any]]
    batch_size: int
    # The rows that are scored: taken off the training file, and from the test file.
    validation_rows: int = 0
    test_rows: int | None = 0
    # In the names of the parameters to which an expert gives a second learning rate.
    second_group: str | None = None
    # Otherwise the score is the loss.
    has_accuracy: bool = False
    has_frozen_base: bool = False
    collate: Callable[[list[Any]], Batch] = padded
    # None where TRL's `DPOTrainer` has the loop and the loss.
    loss: Callable[[nn.Module, Batch], Tensor] | None = _own_loss


def _classifier(name: str) -> nn.Module:
    kind = import_peer("transformers").AutoModelForSequenceClassification
    return kind.from_pretrained(name, num_labels=77, dtype=torch.float32)


def _lora(dtype: torch.dtype = torch.float32) -> nn.Module:
    kind, peft = import_peer("transformers").AutoModelForCausalLM, import_peer("peft")
    base = kind.from_pretrained(DECODER, dtype=dtype, use_cache=False)
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))


def lora_by_unsloth(dtype: torch.dtype = torch.float32) -> nn.Module:
    """It needs an environment with Unsloth, which pins older releases of its libraries."""
    loader = import_peer("unsloth").FastLanguageModel
    options = {"use_gradient_checkpointing": False}
    base, _ = loader.from_pretrained(DECODER, dtype=dtype, load_in_4bit=False, **options)
    return loader.get_peft_model(base, r=16, lora_alpha=8, **options)


def _banking77(name: str, *scored: int | None) -> Workload:
    model, examples = partial(_classifier, name), partial(banking77, model=name)
    return Workload(model, examples, 32, *scored, "classifier", has_accuracy=True)


_with_lora = partial(Workload, _lora, has_frozen_base=True)
WORKLOADS = {
    "minilm": _banking77(ENCODER, 1000, None),
    "lora": _with_lora(gsm8k, 4, 12, 16, "lora_B"),
    "dpo": _with_lora(partial(preferences.prompts, answers=2), 4, loss=None),
    "groups": _with_lora(
        partial(preferences.prompts, answers=8),
        1,
        collate=preferences.in_groups,
        loss=preferences.group_loss,
    ),
    "multilingual": _banking77(_MULTILINGUAL, 0, 640),
    "recommender": Workload(
        recommender.Recommender, recommender.clicks, 1024, 0, 8192, collate=recommender.columns
    ),
    "tagging": Workload(held_out.tagger, held_out.punctuation, 8, 0, 200, "classifier"),
    "t5": Workload(held_out.t5, held_out.named_classes, 16, 0, 320),
    "contrastive": Workload(held_out.SentenceEmbedder, banking77, 32, 0, 1600),
}
