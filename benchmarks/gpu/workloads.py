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
    # Its weights are fresh, but it stands for a pretrained model.
    is_fine_tuning: bool = False


def _images(size: int, pixels: int, classes: int) -> list[Batch]:
    return [
        ({"x": torch.randn(size, 3, pixels, pixels)}, torch.randint(classes, (size,)))
        for _ in range(_BATCHES)
    ]


def _documents(model: Any, size: int, length: int) -> list[Batch]:
    tokens = torch.randint(model.config.vocab_size, (_BATCHES, size, length))
    return [({"input_ids": ids, "labels": ids}, None) for ids in tokens]


def policy(toy: bool) -> Workload:
    """An MLP of the size that PPO trains, whose step is nothing but launches."""
    width = 16 if toy else 256
    layers = [module for _ in range(3) for module in (nn.Linear(width, width), nn.Tanh())]
    batches: list[Batch] = [
        ({"input": torch.randn(width, width)}, torch.randint(6, (width,))) for _ in range(_BATCHES)
    ]
    return Workload(nn.Sequential(*layers, nn.Linear(width, 6)), batches, adamw, 3e-4)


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
    return Workload(transformers.BertForSequenceClassification(config), batches, adamw, 5e-5, True)


def _decoder(toy: bool) -> Any:
    """SmolLM2-135M's sizes."""
    transformers = import_peer("transformers")
    full = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    full |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    sizes = {**_TOY_TEXT, "intermediate_size": 48} if toy else full
    config = transformers.LlamaConfig(use_cache=False, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def _with_adapters(model: Any) -> Any:
    """Of rank 16. Like a published checkpoint's, the frozen weights fit into bfloat16."""
    peft, adapters = import_peer("peft"), {"r": 16, "target_modules": "all-linear"}
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return peft.get_peft_model(model, peft.LoraConfig(**adapters))


def _answers(config: Any, size: int, usual_length: int) -> list[Batch]:
    """As in GSM8K, the loss is on the answers alone."""
    batches: list[Batch] = []
    for _ in range(_BATCHES):
        inputs = _padded(config, size, usual_length, 0.35)
        mask = inputs["attention_mask"]
        is_answer = mask.bool() & (mask.cumsum(1) > 0.35 * mask.sum(1, keepdim=True))
        batches.append(({**inputs, "labels": inputs["input_ids"].where(is_answer, -100)}, None))
    return batches


def lora_decoder(toy: bool) -> Workload:
    model = _with_adapters(_decoder(toy))
    return Workload(model, _answers(model.config, 4, 6 if toy else 170), adamw, 2e-4, True)


def folded_decoder(toy: bool) -> Workload:
    """All its weights train, on batches so large that half of each is padding to fold away."""
    model = _decoder(toy)
    batches = _answers(model.config, *((4, 6) if toy else (32, 170)))
    return Workload(model, batches, adamw, 2e-5, True)


def shared_prefix(toy: bool) -> Workload:
    """As in GRPO: groups of eight answers to one prompt, which is twice as long as they are."""
    model, (groups, length) = _with_adapters(_decoder(toy)), (1, 4) if toy else (4, 96)
    batches: list[Batch] = []
    for _ in range(_BATCHES):
        prompts = torch.randint(1, model.config.vocab_size, (groups, 2 * length))
        prompts = prompts.repeat_interleave(8, 0)
        answers, mask = _padded(model.config, len(prompts), length, 0.2).values()
        inputs = {
            "input_ids": torch.cat([prompts, answers], 1),
            "attention_mask": torch.cat([torch.ones_like(prompts), mask], 1),
            "labels": torch.cat([torch.full_like(prompts, -100), answers.where(mask > 0, -100)], 1),
        }
        batches.append((inputs, None))
    return Workload(model, batches, adamw, 2e-5, True)


# The most telling come first. To add a workload, add its function here.
_IN_ORDER = (resnet20, padded_encoder, gpt2, lora_decoder, policy, shared_prefix, folded_decoder)
WORKLOADS = {function.__name__: function for function in (*_IN_ORDER, resnet50)}
