"""Padded batches, and small models drawn at random, some of which do read their padding."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, CLASSES = 11, 8, 2, 17
PADDINGS = ("right", "left", "holes", "none", "empty row")


def padded_batch(padding="right", batch=4, length=9, vocabulary=VOCABULARY):
    """Tokens, the mask of the live ones, and labels."""
    lengths = torch.randint(1, length // 2 + 2, (batch, 1))
    lengths[0] = length
    live = torch.arange(length) < lengths
    if padding == "left":
        live = live.flip(1)
    elif padding == "holes":
        live = (torch.rand(batch, length) < 0.5).index_fill(1, torch.tensor(0), True)
    elif padding == "none":
        live = torch.ones_like(live)
    elif padding == "empty row":
        live[-1] = False
    tokens, labels = torch.randint(3, vocabulary, (2, batch, length))
    return tokens * live, live, labels.masked_fill(~live, -100)


def _heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def _pairs(live, is_causal):
    sees = live[:, None, None, :]
    return sees & torch.ones(live.shape[1], live.shape[1]).tril().bool() if is_causal else sees


def _added(sees, low, like):
    return torch.zeros(sees.shape, dtype=like.dtype).masked_fill(~sees, low)


def fused(mask, is_causal=False, **options):
    def attend(self, x, live):
        q, k, v = map(_heads, self.triple(x).chunk(3, -1))
        if options.get("enable_gqa"):
            k, v = k[:, :1], v[:, :1]
        sees = _pairs(live, is_causal)
        masks = {
            "none": None,
            "bool": sees,
            "learned": _added(sees, -math.inf, x) + self.bias[:, : x.shape[1], : x.shape[1]],
        }
        given = masks[mask] if mask in masks else _added(sees, mask, x)
        causal = is_causal and given is None
        y = F.scaled_dot_product_attention(q, k, v, given, self.p, causal, **options)
        return x + y.transpose(1, 2).flatten(2)

    return attend


def written(low, is_causal=False, style="fill"):
    def attend(self, x, live):
        q, k, v = map(_heads, self.triple(x).chunk(3, -1))
        scores, sees = q @ k.transpose(-2, -1) / 2, _pairs(live, is_causal)
        if style == "fill":
            scores = scores.masked_fill(~sees, low)
        elif style == "in place":
            scores += self.bias[:, : x.shape[1], : x.shape[1]]
            scores.masked_fill_(~sees, low)
        elif style == "where":
            scores = torch.where(sees, scores, low)
        elif style == "capped":  # which brings the hidden keys back
            scores = (scores + _added(sees, low, x)).tanh()
        elif style == "capped first":
            scores = scores.tanh() * 5 + _added(sees, low, x)
        else:
            scores = _added(sees, low, x) + scores
        weights = F.dropout(F.softmax(scores, dim=-1), self.p)
        if style == "smoothed":
            weights = weights + 0.1
        return x + (weights @ v).transpose(1, 2).flatten(2)

    return attend


def one_head(self, x, live):
    scores = torch.bmm(self.linear(x), x.transpose(1, 2)).masked_fill(~live[:, None], -1e9)
    return torch.bmm(scores.softmax(-1), x)


def rotate(self, x, live):
    heads = _heads(x)
    angle = torch.arange(x.shape[1], dtype=x.dtype)[:, None]
    turned = torch.cat([-heads[..., 2:], heads[..., :2]], -1)
    return (heads * angle.cos() + turned * angle.sin()).transpose(1, 2).reshape(x.shape)


def write_through_view(self, x, live):
    y = self.linear(x)
    before, view = y + 1, y[..., :3]
    y[:, 0] = x[:, -1]
    view.mul_(2)
    y += x
    return y + before + view.sum(-1, keepdim=True)


def change_operand_later(self, x, live):
    shift = torch.ones(x.shape, dtype=x.dtype)
    y = x + shift
    shift.mul_(5)
    return y


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def _multi_head(self, x, live, **options):
    return x + self.attention(x, x, x, key_padding_mask=~live, **options)[0]


# With these, a padded position reaches no other.
ROW_BY_ROW = {
    "gelu": lambda s, x, live: x + F.dropout(F.gelu(s.linear(x)), s.p),
    "relu in place": lambda s, x, live: F.relu(s.linear(x), inplace=True) + x,
    "wide": lambda s, x, live: x + s.wide(x),
    "gated": lambda s, x, live: F.silu(s.linear(x)) * x,
    "layer norm": lambda s, x, live: s.norm(x),
    "rms norm": lambda s, x, live: F.rms_norm(x, (WIDTH,), s.norm.weight, 1e-3),
    "own norm": lambda s, x, live: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1).sqrt(),
    "flat": lambda s, x, live: s.linear(x.flatten(0, 1)).view(x.shape),
    "time first": lambda s, x, live: s.linear(x.transpose(0, 1)).transpose(0, 1),
    "positions": lambda s, x, live: x + s.positions[: x.shape[1]],
    "zeroed": lambda s, x, live: x * live[..., None],
    "filled": lambda s, x, live: x.masked_fill(~live[..., None], 0.5),
    "own function": lambda s, x, live: Cube.apply(x.tanh()),
    "rotate": rotate,
    "operand changes": change_operand_later,
    "fused": fused("bool"),
    "fused, causal": fused("bool", True, enable_gqa=True),
    "fused, -inf": fused(-math.inf, True, scale=0.3),
    "fused, -1e4": fused(-1e4),
    "fused, learned": fused("learned"),
    "written": written(-1e9),
    "written, -inf": written(-math.inf, style="where"),
    "written, added": written(-1e4, True, "added"),
    "written, in place": written(-1e30, True, "in place"),
    "written, capped first": written(-1e9, style="capped first"),
    "one head": one_head,
    "multi-head": lambda s, x, live: _multi_head(s, x, live, need_weights=False),
    "encoder": lambda s, x, live: s.encoder(x, src_key_padding_mask=~live),
}
READ_PADDING = {
    "no mask": fused("none"),
    "causal only": fused("none", True),
    "weak mask": fused(-3.0),
    "weak written mask": written(-3.0),
    "capped": written(-1e9, style="capped"),
    "smoothed": written(-1e9, style="smoothed"),
    "written, causal -inf": written(-math.inf, True),
    "with weights": _multi_head,
    "mean": lambda s, x, live: x + x.mean(1, keepdim=True),
    "batch mean": lambda s, x, live: x - x.mean(0),
    "norm over time": lambda s, x, live: F.layer_norm(x, x.shape[1:]),
    "softmax over time": lambda s, x, live: x.softmax(1),
    "convolution": lambda s, x, live: s.convolution(x.mT).mT,
    "cumsum": lambda s, x, live: x.cumsum(1),
    "reverse": lambda s, x, live: x.flip(1),
    "shift": lambda s, x, live: torch.cat([x[:, 1:], x[:, :1]], 1),
    "neighbours": lambda s, x, live: F.pad(x[:, 1:] * x[:, :-1], (0, 0, 1, 0)),
    "scramble": lambda s, x, live: s.linear(x.mT.reshape(x.shape)),
    "first for all": lambda s, x, live: x + s.linear(x[:, -1:]).expand_as(x),
    "recurrent": lambda s, x, live: s.recurrent(x)[0],
    "write": write_through_view,
    "complex": lambda s, x, live: x + torch.fft.fft(x, dim=1).real / 3,
}
LAYERS = ROW_BY_ROW | READ_PADDING


def _masked_mean(y, live):
    weights = live[..., None].expand(y.shape).to(y.dtype)
    return (y * weights).sum(1) / weights.sum(1)


def _last(live):
    return (torch.arange(live.shape[1]) * live).argmax(1)


def _tokens(y, labels, **options):
    return F.cross_entropy(y.flatten(0, 1), labels.flatten(), **options)


MASKED_LOSSES = {
    "tokens": lambda y, live, labels: _tokens(y, labels),
    "classes first": lambda y, live, labels: F.cross_entropy(y.mT, labels, reduction="sum"),
    "shifted": lambda y, live, labels: _tokens(y[:, :-1].contiguous(), labels[:, 1:]),
    "smoothed": lambda y, live, labels: _tokens(y, labels, label_smoothing=0.1),
    "weighted": lambda y, live, labels: _tokens(y, labels, weight=torch.arange(y.shape[-1]).to(y)),
    "per token": lambda y, live, labels: (
        _tokens(y, labels.clamp(0), reduction="none") * live.flatten()
    ).sum(),
    "gathered": lambda y, live, labels: (
        y.log_softmax(-1).gather(-1, labels.clamp(0)[..., None])[..., 0] * live
    ).sum(),
    "picked": lambda y, live, labels: y[live].square().sum(),
    "first": lambda y, live, labels: y[:, 0].square().mean(),
    "last": lambda y, live, labels: y[torch.arange(len(y)), _last(live)].square().mean(),
    "mean": lambda y, live, labels: _masked_mean(y, live).square().mean(),
    "max": lambda y, live, labels: y.masked_fill(~live[..., None], -9).amax(1).mean(),
    "one by one": lambda y, live, labels: sum(
        row[:n].square().sum() for row, n in zip(y, live.sum(1), strict=True)
    ),
}
LOSSES = MASKED_LOSSES | {
    "everything": lambda y, live, labels: y.square().mean(),
    "labelled padding": lambda y, live, labels: _tokens(y, labels.clamp(0)),
    "no label": lambda y, live, labels: _tokens(y, torch.full_like(labels, -100)),
    "two losses": lambda y, live, labels: _tokens(y, labels) + y[:, -1].square().mean(),
}


class Layer(nn.Module):
    def __init__(self, name, p):
        super().__init__()
        self.name, self.p = name, p
        self.linear, self.triple = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.positions = nn.Parameter(torch.randn(40, WIDTH))
        self.bias = nn.Parameter(torch.randn(HEADS, 40, 40))
        if name in ("multi-head", "with weights"):
            self.attention = nn.MultiheadAttention(WIDTH, HEADS, p, batch_first=True)
        elif name == "encoder":
            layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, p, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)
        elif name == "convolution":
            self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        elif name == "wide":
            sides = (WIDTH, 32), (32, 32), (32, WIDTH)
            self.wide = nn.Sequential(*(nn.Linear(*own) for own in sides))
        elif name == "recurrent":
            self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x, live):
        return LAYERS[self.name](self, x, live)


class Tagger(nn.Module):
    """`reentrant` is None for no activation checkpointing."""

    def __init__(self, names=("fused", "gelu", "layer norm"), p=0.0, reentrant=None):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.ModuleList(Layer(name, p) for name in names)
        self.reentrant = reentrant

    def forward(self, tokens, live):
        x = self.tokens(tokens)
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x, live)
            else:
                x = checkpoint(layer, x, live, use_reentrant=self.reentrant)
        return self.head(x)


class Block(nn.Module):
    """It gets its mask and its positions from the model, as Hugging Face's blocks do."""

    def __init__(self, is_written, p):
        super().__init__()
        self.is_written, self.p, self.norm = is_written, p, nn.LayerNorm(WIDTH)
        self.triple, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.wide = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))

    def forward(self, x, mask, angles):
        q, k, v = map(_heads, self.triple(self.norm(x)).chunk(3, -1))
        q, k = (own * angles.cos() + own.flip(-1) * angles.sin() for own in (q, k))
        if self.is_written:
            scores = q @ k.mT
            scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -1e9)
            mixed = F.dropout(scores.softmax(-1), self.p) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, self.p)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + F.dropout(self.wide(x), self.p)


MASKS = ("bool", "lowest", "-1e4", "learned bias", "window", "one head sees all")


class Transformer(nn.Module):
    def __init__(self, is_causal=True, mask="bool", is_written=False, p=0.0, reentrant=None):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.ModuleList(Block(is_written, p) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(HEADS, 40, 40))
        self.is_causal, self.mask, self.reentrant = is_causal, mask, reentrant
        self.counts_live = True

    def states(self, tokens, live):
        x, length = self.tokens(tokens), live.shape[1]
        mask = _pairs(live, self.is_causal).expand(-1, 1, length, -1)
        if self.mask == "window":
            mask = mask.triu(-2)
        elif self.mask == "one head sees all":
            mask = torch.cat([mask, torch.ones_like(mask)], 1)
        elif self.mask != "bool":
            mask = _added(mask, -1e4 if self.mask == "-1e4" else torch.finfo(x.dtype).min, x)
            mask = mask + self.bias[:, :length, :length] if self.mask == "learned bias" else mask
        positions = live.cumsum(1) if self.counts_live else torch.arange(length)[None]
        angles = positions[:, None, :, None] * torch.linspace(0.1, 1, WIDTH // HEADS).to(x)
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x, mask, angles)
            else:
                x = checkpoint(layer, x, mask, angles, use_reentrant=self.reentrant)
        return x

    def forward(self, tokens, live):
        return self.head(self.states(tokens, live))


def with_prefixes(batch, choose):
    """Some examples begin like an earlier one, or are wholly equal to it."""
    tokens, live, labels = (tensor.clone() for tensor in batch)
    for index in range(1, len(tokens)):
        other, count = choose.randrange(index), choose.randint(0, tokens.shape[1] + 1)
        for tensor in (tokens, live):
            tensor[index, :count] = tensor[other, :count]
    return tokens, live, labels.clamp(3).masked_fill(~live, -100)


def draw(seed):
    """A model in float64, three batches, and the name of a loss for each."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    reentrant = choose.choice([None, None, None, False, False, True])
    if seed % 3:
        model = Transformer(choose.random() < 0.7, choose.choice(MASKS), seed % 2, 0.0, reentrant)
        model.counts_live = choose.random() < 0.5
    else:
        pool = list(LAYERS if choose.random() < 0.5 else ROW_BY_ROW)
        model = Tagger(choose.choices(pool, k=choose.randint(1, 4)), 0.0, reentrant)
    steps = []
    for _ in range(3):
        sizes = choose.choice([1, 2, 3, 8]), choose.choice([2, 5, 8, 13])
        batch = padded_batch(choose.choice(PADDINGS), *sizes)
        batch = with_prefixes(batch, choose) if choose.random() < 0.5 else batch
        losses = LOSSES if choose.random() < 0.4 else MASKED_LOSSES
        steps.append((batch, choose.choice(list(losses))))
    return model.double(), steps
