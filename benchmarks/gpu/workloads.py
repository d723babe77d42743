"""The models whose steps are timed. Step time needs neither trained weights nor real data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers import import_peer
from benchmarks.workloads import adamw
from sooner.demo.resnet import Bottleneck, ResNet
from sooner.demo.training import make_optimizer

# The model's keyword arguments, and the targets. Without targets, the model returns its own loss.
Batch = tuple[dict[str, Tensor], Tensor | None]
_BATCHES = 8
_TOY_TEXT = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOY_TEXT |= {"bos_token_id": 0, "eos_token_id": 0}


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: list[Batch]
    optimizer: Callable[[nn.Module, float, bool | None], torch.optim.Optimizer]
    learning_rate: float


def _images(size: int, pixels: int, classes: int) -> list[Batch]:
    return [
        ({"x": torch.randn(size, 3, pixels, pixels)}, torch.randint(classes, (size,)))
        for _ in range(_BATCHES)
    ]


def _documents(model: Any, size: int, length: int) -> list[Batch]:
    tokens = torch.randint(model.config.vocab_size, (_BATCHES, size, length))
    return [({"input_ids": ids, "labels": ids}, None) for ids in tokens]


def resnet20(toy: bool) -> Workload:
    batches = _images(4, 8, 10) if toy else _images(128, 32, 10)
    return Workload(ResNet((2,)) if toy else ResNet(), batches, make_optimizer, 0.05)


def resnet50(toy: bool) -> Workload:
    blocks, width = ((1, 1), 16) if toy else ((3, 4, 6, 3), 64)
    model = ResNet(blocks, Bottleneck, width=width, classes=1000, large_images=True)
    return Workload(model, _images(*((4, 16) if toy else (64, 224)), 1000), make_optimizer, 0.002)


def gpt2(toy: bool) -> Workload:
    transformers = import_peer("transformers")
    config = transformers.GPT2Config(use_cache=False, **(_TOY_TEXT if toy else {}))
    model = transformers.GPT2LMHeadModel(config)
    return Workload(model, _documents(model, *((2, 8) if toy else (8, 512))), adamw, 3e-4)


def _padded(config: Any, size: int, usual_length: int, spread: float) -> dict[str, Tensor]:
    """To the longest text of the batch, so the shapes change."""
    lengths = (usual_length * (spread * torch.randn(size, 1)).exp()).clamp(2, 512).long()
    mask = (torch.arange(int(lengths.max())) < lengths).long()
    ids = torch.randint(1, config.vocab_size, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask}


def padded_encoder(toy: bool) -> Workload:
    """The sizes of all-MiniLM-L6-v2, and texts about as long as Banking77's."""
    transformers = import_peer("transformers")
    sizes = _TOY_TEXT if toy else {"hidden_size": 384, "num_hidden_layers": 6}
    inner = 4 * sizes["hidden_size"]
    config = transformers.BertConfig(intermediate_size=inner, num_labels=77, **sizes)
    size, length = (4, 4) if toy else (32, 14)
    batches: list[Batch] = [
        (_padded(config, size, length, 0.55), torch.randint(77, (size,))) for _ in range(_BATCHES)
    ]
    return Workload(transformers.BertForSequenceClassification(config), batches, adamw, 5e-5)


def lora_decoder(toy: bool) -> Workload:
    """SmolLM2-135M's sizes with rank-16 adapters, and as in GSM8K, a loss on the answers alone."""
    transformers, peft = import_peer("transformers"), import_peer("peft")
    full = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    full |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    sizes = {**_TOY_TEXT, "intermediate_size": 48} if toy else full
    config = transformers.LlamaConfig(use_cache=False, tie_word_embeddings=True, **sizes)
    batches: list[Batch] = []
    for _ in range(_BATCHES):
        inputs = _padded(config, 4, 6 if toy else 170, 0.35)
        mask = inputs["attention_mask"]
        is_answer = mask.bool() & (mask.cumsum(1) > 0.35 * mask.sum(1, keepdim=True))
        batches.append(({**inputs, "labels": inputs["input_ids"].where(is_answer, -100)}, None))
    adapters = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
    return Workload(model, batches, adamw, 2e-4)


# To add a workload, add its function here.
WORKLOADS = {f.__name__: f for f in (resnet20, resnet50, gpt2, padded_encoder, lora_decoder)}
