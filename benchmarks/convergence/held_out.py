"""Loops that were written after the rules of level "fast", and run without tuning.

Each is of a kind on which those rules act, since elsewhere "fast" is "safe" and cannot lose.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.convergence.kinds import (
    Boost,
    accuracy,
    digits,
    kind,
    predict,
    sample,
    text,
    update,
    windows,
)
from benchmarks.models import GPT, TransformerBlock, loss_of
from benchmarks.peers import import_peer

_PADDING, _START, _WORDS = 0, 1, 16


class _Translator(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(_WORDS, width), nn.Embedding(8, width)
        self.transformer = nn.Transformer(width, 2, 1, 1, 2 * width, 0.1, batch_first=True)
        self.transformer.encoder.use_nested_tensor = False
        self.head = nn.Linear(width, _WORDS)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        padding = source == _PADDING
        features = self.transformer(
            *(self.words(tokens) + self.positions.weight for tokens in (source, target)),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(8),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return self.head(features)


@kind("Encoder and decoder that sort, with Noam's schedule", "loss", "min", seeds=24)
def sequence_to_sequence(boost: Boost, steps: int = 200) -> float:
    """After The Annotated Transformer's copy task."""

    def pairs(size: int) -> tuple[Tensor, Tensor, Tensor]:
        is_word = torch.arange(8) < torch.randint(4, 9, (size, 1))
        source = torch.randint(2, _WORDS, (size, 8)) * is_word
        wanted = source.sort(descending=True).values
        return source, F.pad(wanted[:, :-1], (1, 0), value=_START), wanted

    def loss(scores: Tensor, wanted: Tensor, smoothing: float) -> Tensor:
        return F.cross_entropy(scores.mT, wanted, ignore_index=_PADDING, label_smoothing=smoothing)

    model = _Translator()
    optimizer = torch.optim.Adam(model.parameters(), 0.5, betas=(0.9, 0.98), eps=1e-9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 32**-0.5 * min((step + 1) ** -0.5, (step + 1) * 50**-1.5)
    )
    boost(model, optimizer, steps)
    for _ in range(steps):
        source, target, wanted = pairs(48)
        update(optimizer, loss(model(source, target), wanted, 0.1))
        scheduler.step()
    source, target, wanted = pairs(1000)
    return loss(predict(model, source, target), wanted, 0).item()


@kind("Denoising autoencoder, with a plateau scheduler", "squared error", "min")
def autoencoder(boost: Boost) -> float:
    def normed(layer: nn.Module) -> list[nn.Module]:
        return [layer, nn.GroupNorm(4, layer.out_channels), nn.SiLU()]

    def error(split: str) -> float:
        return F.mse_loss(predict(model, digits(split, 12, 0.3)[0]), digits(split, 12)[0]).item()

    model = nn.Sequential(
        *normed(nn.Conv2d(1, 8, 3, 2, 1)),
        *normed(nn.Conv2d(8, 16, 3, 2, 1)),
        *normed(nn.ConvTranspose2d(16, 8, 4, 2, 1)),
        nn.ConvTranspose2d(8, 1, 4, 2, 1),
    )
    optimizer, images = torch.optim.Adam(model.parameters(), 1e-2), digits("train", 12)[0]
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.3, patience=0, threshold=0.02
    )
    boost(model, optimizer, 15 * 30)
    for _ in range(15):
        for _ in range(30):
            (x,) = sample(32, images)
            update(optimizer, F.mse_loss(model(x + 0.3 * torch.randn_like(x)), x))
        scheduler.step(error("validation"))
    return error("test")


class _SmallViT(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 4, 4)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 16, width))
        self.blocks = nn.Sequential(*(TransformerBlock(width, 2, False) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).mT + self.positions).mean(1))


@kind("ViT with mixup and soft labels", "accuracy, %", "max")
def vit_mixup(boost: Boost, steps: int = 250) -> float:
    model, data = _SmallViT(), digits("train", 16)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    boost(model, optimizer, steps)
    for _ in range(steps):
        (x, y), share = sample(24, *data), torch.distributions.Beta(0.2, 0.2).sample()
        x, y = (t.lerp(t.flip(0), share) for t in (x, F.one_hot(y, 10).float()))
        update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()
    return accuracy(model, *digits("test", 16))


@kind("GPT that sees a short text many times", "loss", "min")
def gpt_many_epochs(boost: Boost) -> float:
    """After the character models that are trained on one book, and scored at their last step."""
    model, pages = GPT(32, 1, 2), windows(text("train"), 400, 32, seed=1)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    boost(model, optimizer, 12 * 25)
    for _ in range(12):
        for rows in torch.randperm(400).split(16):
            update(optimizer, loss_of(model(pages[0][rows]), pages[1][rows]))
    x, y = windows(text("test"), 256, 32, seed=0)
    return loss_of(predict(model, x), y).item()


def _hugging_face_run(boost: Boost, model: nn.Module, steps: int, batch_size: int) -> float:
    """With the schedule and the clipping of `Trainer`."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = import_peer("transformers").get_linear_schedule_with_warmup
    scheduler = schedule(optimizer, steps // 10, steps)
    boost(model, optimizer, steps)
    for _ in range(steps):
        x, y = windows(text("train"), batch_size, 32)
        update(optimizer, loss_of(model(x), y), clip=1.0)
        scheduler.step()
    x, y = windows(text("test"), 256, 32, seed=0)
    return loss_of(predict(model, x), y).item()


@kind("GPT-2 from Hugging Face, with tied embeddings", "loss", "min")
def gpt2(boost: Boost, steps: int = 200) -> float:
    library = import_peer("transformers")
    tokens = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    sizes = library.GPT2Config(n_positions=64, n_embd=48, n_layer=2, n_head=2, **tokens)
    return _hugging_face_run(boost, library.GPT2LMHeadModel(sizes), steps, 12)


@kind("Llama from Hugging Face, on batches of three", "loss", "min")
def llama_small_batch(boost: Boost, steps: int = 600) -> float:
    library = import_peer("transformers")
    sizes = library.LlamaConfig(
        vocab_size=256,
        hidden_size=48,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return _hugging_face_run(boost, library.LlamaForCausalLM(sizes), steps, 3)
