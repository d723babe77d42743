"""Three tasks that had no part in choosing any default."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fine_tuning.examples import ENCODER, Example, read_rows, tokenizer_of
from benchmarks.peers import import_peer

_T5, _MARKS = "google-t5/t5-small", ("", ",", ".", "?")
_TEMPERATURE = 0.05


def tagger() -> nn.Module:
    kind = import_peer("transformers").AutoModelForTokenClassification
    return kind.from_pretrained(ENCODER, num_labels=len(_MARKS), dtype=torch.float32)


def punctuation(folder: Path, split: str) -> list[Example]:
    """GSM8K's questions without their marks. A word's tag is the mark that followed it."""
    rows = read_rows(folder / "gsm8k" / f"{split}.jsonl")
    texts = [re.findall(r"(\S+?)([,.?]?)(?:\s+|$)", row["question"]) for row in rows]
    words = [[word for word, _ in text] for text in texts]
    encoded = tokenizer_of(ENCODER)(words, is_split_into_words=True)
    return [
        (own.ids, [-100 if word is None else _MARKS.index(text[word][1]) for word in own.word_ids])
        for own, text in zip(encoded.encodings, texts, strict=True)
    ]


def t5() -> nn.Module:
    kind = import_peer("transformers").AutoModelForSeq2SeqLM
    return kind.from_pretrained(_T5, dtype=torch.float32, use_cache=False)


def named_classes(folder: Path, split: str) -> list[Example]:
    """From a question of Banking77 to the name of its class."""
    rows, tokenizer = read_rows(folder / "banking77" / f"{split}.csv"), tokenizer_of(_T5)
    names = tokenizer([row["category"].replace("_", " ") for row in rows])["input_ids"]
    return list(zip(tokenizer([row["text"] for row in rows])["input_ids"], names, strict=True))


class SentenceEmbedder(nn.Module):
    """With the supervised contrastive loss (Khosla et al., 2020) over a batch."""

    def __init__(self) -> None:
        super().__init__()
        kind = import_peer("transformers").AutoModel
        self.encoder = kind.from_pretrained(ENCODER, add_pooling_layer=False, dtype=torch.float32)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        embeddings = F.normalize((states * attention_mask[..., None]).sum(1))
        is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        scores = (embeddings @ embeddings.T / _TEMPERATURE).masked_fill(is_self, -1e4)
        is_pair = (labels[:, None] == labels) & ~is_self
        return {"loss": -(scores.log_softmax(1) * is_pair).sum() / is_pair.sum().clamp(min=1)}
