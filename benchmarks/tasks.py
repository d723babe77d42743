"""Workloads that are trained to the end and scored."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import fields, models
from benchmarks.harness import Options
from benchmarks.peers import import_peer
from benchmarks.workloads import (
    WORKLOADS,
    Batches,
    Workload,
    adamw,
    library_text,
    load_images,
    text_windows,
)
from sooner.demo import training
from sooner.demo.resnet import ResNet


@dataclass(frozen=True)
class Images:
    """Scored by accuracy, in percent."""

    pixels: int = 32
    is_fashion: bool = False
    goal = "max"

    def batches(self, options: Options, size: int, seed: int) -> Batches:
        data = load_images(self._chosen(options), "train")
        return ((self._sized(x), y) for x, y in training.batches(data, size, seed, flip=True))

    def score(self, model: nn.Module, options: Options, split: str) -> float:
        data = load_images(self._chosen(options), split)[: 250 if options.quick else None]
        inputs = (self._sized(training.to_inputs(x)) for x in data.images.split(250))
        outputs = (model(x.to(options.device)) for x in inputs)
        guesses = torch.cat([models.logits_of(output).argmax(1).cpu() for output in outputs])
        return 100 * (guesses == data.labels).float().mean().item()

    def _chosen(self, options: Options) -> Options:
        return dataclasses.replace(options, images=options.fashion) if self.is_fashion else options

    def _sized(self, x: Tensor) -> Tensor:
        return x if x.shape[-1] == self.pixels else F.interpolate(x, self.pixels, mode="bilinear")


@dataclass(frozen=True)
class Text:
    """Python's standard library, scored by the loss of the next byte or token."""

    length: int
    scored_windows: int
    tokenizer: str | None = None
    # Whether only the token after the whole window is predicted.
    has_one_target: bool = False
    goal = "min"

    def batches(self, options: Options, size: int, seed: int, split: str = "train") -> Batches:
        windows = text_windows(self._tokens(split), size, self.length, seed)
        return ((x, y[:, -1]) for x, y in windows) if self.has_one_target else windows

    def score(self, model: nn.Module, options: Options, split: str) -> float:
        count = 8 if options.quick else self.scored_windows
        x, y = next(self.batches(options, count, 0, split))
        losses = [
            models.loss_of(model(inputs.to(options.device)), targets.to(options.device))
            for inputs, targets in zip(x.split(8), y.split(8), strict=True)
        ]
        return torch.stack(losses).mean().item()

    def _tokens(self, split: str) -> Tensor:
        text = library_text(split)
        if self.tokenizer is None:
            return torch.frombuffer(bytearray(text), dtype=torch.uint8)
        tokenizer = import_peer("transformers").AutoTokenizer.from_pretrained(self.tokenizer)
        pages = [text[i : i + 2000].decode(errors="ignore") for i in range(0, len(text), 8000)]
        return torch.tensor([t for page in tokenizer(pages, verbose=False).input_ids for t in page])


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module, float, bool | None], torch.optim.Optimizer]
    # Where the search for a rate starts.
    rate: float
    data: Images | Text | fields.Poisson | fields.Picture
    batch_size: int
    steps: int
    # Where the search for the length of "fast" starts, as a share of `steps`.
    share: float = 1.0
    # Such a task had no part in choosing the defaults. Nothing is searched, and "fast" runs for
    # as long as its report advises.
    is_held_out: bool = False
    loss: Callable[[Any, Tensor], Tensor] = models.loss_of
    # Whether its loss is wrong in 16 bits, so that no expert would use autocast.
    needs_float32: bool = False

    @property
    def takes_images(self) -> bool:
        return isinstance(self.data, Images)

    def batches(self, options: Options, seed: int = 0) -> Batches:
        size = max(2, self.batch_size // 4) if options.quick else self.batch_size
        return self.data.batches(options, size, seed)


def _from_timm(name: str, **arguments: object) -> nn.Module:
    return import_peer("timm").create_model(name, num_classes=10, **arguments)


def _image_model() -> nn.Module:
    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    models = import_peer("transformers").AutoModelForImageClassification
    return models.from_pretrained("microsoft/resnet-50", **options).train()


def _small_convmixer() -> nn.Module:
    return import_peer("timm").models.ConvMixer(96, 4, 5, 2, num_classes=10)


def _small_llama() -> nn.Module:
    transformers = import_peer("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def _language_model(name: str) -> nn.Module:
    kind = import_peer("transformers").AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32).train()


def _fine_tuning_on_text(name: str, steps: int) -> Task:
    model = partial(_language_model, name)
    return Task(model, adamw, 2e-4, Text(64, 96, name), 4, steps, is_held_out=True)


_resnet18 = partial(_from_timm, "resnet18.a1_in1k", pretrained=True)
_small_vit = partial(
    _from_timm, "vit_tiny_patch16_224", img_size=32, patch_size=4, embed_dim=96, depth=4
)
_pinn = partial(fields.perceptron, 2, 128, 128, 128, 128, 1, activation=nn.Tanh)
_field = partial(fields.perceptron, 128, 128, 128, 128, 3)
_sgd, _FASHION = training.make_optimizer, Images(is_fashion=True)

TASKS = {
    "resnet": Task(ResNet, _sgd, 0.2, Images(), 128, 1000, 0.65),
    "resnet-long": Task(ResNet, _sgd, 0.2, Images(), 128, 8000, 0.6),
    "gpt": Task(models.GPT, adamw, 1.2e-2, Text(128, 1024), 32, 800, 0.44),
    "gpt-long": Task(models.GPT, adamw, 1.2e-2, Text(128, 1024), 32, 6400, 0.55),
    "dense": Task(models.ByteMLP, adamw, 1.6e-2, Text(16, 2**16, None, True), 1024, 2000, 0.6),
    "fine-tune": Task(_resnet18, adamw, 2e-3, Images(64), 64, 200, 0.83),
    "pinn": Task(
        *(_pinn, adamw, 1.6e-2, fields.Poisson(), 2048, 600, 0.3),
        loss=fields.poisson_loss,
        needs_float32=True,
    ),
    "field": Task(
        _field, adamw, 1.6e-2, fields.Picture(), 2048, 2000, 0.33, loss=fields.picture_loss
    ),
    "densenet": Task(models.small_densenet, _sgd, 0.1, _FASHION, 64, 300, is_held_out=True),
    "vit": Task(_small_vit, adamw, 1e-3, _FASHION, 64, 250, is_held_out=True),
    "convmixer": Task(_small_convmixer, adamw, 4e-2, _FASHION, 64, 250, is_held_out=True),
    "llama": Task(_small_llama, adamw, 2e-3, Text(128, 512), 16, 400, is_held_out=True),
    "distilgpt2": _fine_tuning_on_text("distilbert/distilgpt2", 30),
    "smollm2": _fine_tuning_on_text("HuggingFaceTB/SmolLM2-135M-Instruct", 50),
    "resnet50": Task(_image_model, adamw, 1e-3, _FASHION, 64, 100, is_held_out=True),
}
TRAINABLE: dict[str, Workload | Task] = {**WORKLOADS, **TASKS}
