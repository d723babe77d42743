"""Banking77 and GSM8K as tokens, and the ways to put those in batches."""

import csv
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.peers import import_peer

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
IGNORED = -100
FILES = ("banking77/train.csv", "banking77/test.csv", "gsm8k/train.jsonl", "gsm8k/test.jsonl")

# Tokens, and a class or a list of labels.
Example = tuple[list[int], int | list[int]]
Batch = dict[str, Any]


def tokenizer_of(name: str) -> Any:
    return import_peer("transformers").AutoTokenizer.from_pretrained(name)


def read_rows(path: Path) -> list[dict[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def banking77(folder: Path, split: str, model: str = ENCODER) -> list[Example]:
    rows = read_rows(folder / "banking77" / f"{split}.csv")
    classes = sorted({row["category"] for row in rows})
    tokens = tokenizer_of(model)([row["text"] for row in rows])["input_ids"]
    return [(own, classes.index(row["category"])) for own, row in zip(tokens, rows, strict=True)]


def gsm8k(folder: Path, split: str) -> list[Example]:
    """The loss is on the answers."""
    rows, tokenizer = read_rows(folder / "gsm8k" / f"{split}.jsonl"), tokenizer_of(DECODER)
    questions = tokenizer([row["question"] + "\n" for row in rows])["input_ids"]
    answers = tokenizer([row["answer"] + tokenizer.eos_token for row in rows])["input_ids"]
    return [(q + a, [IGNORED] * len(q) + a) for q, a in zip(questions, answers, strict=True)]


def _filled(rows: list[Any], filler: int) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)


def padded(examples: list[Example]) -> Batch:
    """To the longest example of the batch."""
    tokens, labels = map(list, zip(*examples, strict=True))
    return {
        "input_ids": _filled(tokens, 0),
        "attention_mask": _filled([[1] * len(own) for own in tokens], 0),
        "labels": torch.tensor(labels) if isinstance(labels[0], int) else _filled(labels, IGNORED),
    }


def flattened(examples: list[Example]) -> Batch:
    """By the collator of TRL's `padding_free`. Only a decoder tells the examples apart."""
    kind = import_peer("trl.trainer.sft_trainer").DataCollatorForLanguageModeling
    rows = [{"input_ids": tokens, "labels": labels} for tokens, labels in examples]
    return dict(kind(pad_token_id=0, padding_free=True)(rows))
