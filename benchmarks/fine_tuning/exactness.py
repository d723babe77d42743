"""Holds `dead_rows` against plain PyTorch on many text models, and counts the arithmetic left."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sooner
from benchmarks.fine_tuning.counts import multiplications
from benchmarks.harness import Options, Results, table
from benchmarks.peers import import_peer
from benchmarks.zoo.specimens import SPECIMENS
from sooner.methods import DeadRows

SIDES = ("right", "left")
ZOO = (
    *(f"{name} (transformers)" for name in ("BERT", "GPT-2", "Llama", "Mixtral", "T5", "Whisper")),
    *("Llama with LoRA (peft)", "LSTM", "Sparse embedding"),
)
# The arithmetic "falls with the live share" if it is at most this much above it.
SLACK, TOLERANCE = 0.1, 1e-4

_SIZES = {
    **{"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    "num_attention_heads": 2,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_TWO_SIDED = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
_TWO_SIDED |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128}


def _hub(family: str, task: str, **sizes: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        transformers = import_peer("transformers")
        config = transformers.AutoConfig.for_model(family, **{**_SIZES, **sizes})
        return getattr(transformers, f"AutoModel{task}").from_config(config)

    return build


_classifier = partial(_hub, task="ForSequenceClassification", num_labels=5)
_tagger = partial(_hub, task="ForTokenClassification", num_labels=256)
_decoder = partial(_hub, task="ForCausalLM")
OTHERS = {
    "BERT, eager attention": _classifier("bert", attn_implementation="eager"),
    "RoBERTa": _classifier("roberta"),
    "DistilBERT": _classifier("distilbert", hidden_dim=128),
    "ALBERT": _classifier("albert", embedding_size=32),
    "ELECTRA": _tagger("electra", embedding_size=32),
    "MPNet": _tagger("mpnet"),
    "DeBERTa-v2": _classifier("deberta-v2", pooler_hidden_size=64),
    "DeBERTa-v3": _tagger(
        "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8
    ),
    "ModernBERT": _classifier("modernbert", cls_token_id=1, sep_token_id=2, local_attention=8),
    "GPT-2, as a classifier": _classifier("gpt2"),
    "GPT-NeoX": _decoder("gpt_neox"),
    "OPT": _decoder("opt", ffn_dim=128, word_embed_proj_dim=64),
    "BLOOM": _decoder("bloom"),
    "Falcon": _decoder("falcon"),
    "Phi-3": _decoder("phi3"),
    "Mistral": _decoder("mistral", **_GROUPED, sliding_window=8),
    "Qwen3": _decoder("qwen3", **_GROUPED),
    "Gemma 2": _decoder("gemma2", **_GROUPED, attn_implementation="eager"),
    "Gemma 3": _decoder("gemma3_text", **_GROUPED),
    "BART": _hub("bart", "ForSeq2SeqLM", **_TWO_SIDED),
}


def _without_dropout(model: nn.Module) -> nn.Module:
    for holder in (*model.modules(), getattr(model, "config", model)):
        for key, value in vars(holder).items():
            if isinstance(value, float) and ("drop" in key or key == "p"):
                setattr(holder, key, 0.0)
    return model.train()


def _loss(model: nn.Module, tokens: Tensor, live: Tensor, side: str) -> Tensor:
    labels = tokens.masked_fill(~live, -100)
    if not hasattr(model, "config"):
        return F.cross_entropy(model(tokens).mT, labels)
    inputs = {"input_ids": tokens, "attention_mask": live.long()}
    if model.config.is_encoder_decoder:
        inputs |= {
            "decoder_input_ids": tokens.roll(1, 0),
            "decoder_attention_mask": live.roll(1, 0),
        }
        labels = labels.roll(1, 0)
    if model.config.model_type == "whisper":
        del inputs["input_ids"], inputs["attention_mask"]
        inputs["input_features"] = torch.arange(len(tokens) * 1024.0).cos().view(-1, 32, 32)
    if "SequenceClassification" in type(model).__name__:
        labels = tokens.sum(1) % 5
    return model(**inputs, labels=labels).loss


def check(name: str, side: str, options: Options) -> dict[str, Any]:
    torch.manual_seed(0)
    model = OTHERS[name]() if name in OTHERS else SPECIMENS[name](options).parts()[0][0]
    # As many and as uneven as in a batch of Banking77.
    lengths = torch.tensor([48, 9, 20, 5, 14, 26, 11, 17] + [7, 10, 12, 13, 15, 16, 22, 31] * 3)
    live = torch.arange(48) < lengths[:, None]
    live = live.flip(1) if side == "left" else live
    tokens, outcomes = torch.randint(3, 256, live.shape) * live, []
    for methods in ([], [DeadRows("untimed")]):
        own = _without_dropout(copy.deepcopy(model))
        trained = [p for p in own.parameters() if p.requires_grad]
        optimizer = torch.optim.SGD(trained, 0.0)
        run, losses = sooner.boost(own, optimizer, "O0", methods=methods), []

        def step(own: nn.Module = own, losses: list[Tensor] = losses) -> None:
            own.zero_grad()
            losses.append(_loss(own, tokens, live, side))
            losses[-1].backward()

        # The first passes examine the blocks, and show what the loop reads.
        for _ in range(3 * len(methods)):
            step()
            optimizer.step()
        count = multiplications(step)
        gradients = [p.grad.to_dense().flatten() for p in trained if p.grad is not None]
        outcomes.append((losses[-1].detach(), torch.cat(gradients), count))
    (loss, gradient, count), (our_loss, our_gradient, our_count) = outcomes
    return {
        "loss_error": float((our_loss / loss - 1).abs()),
        "gradient_error": float((our_gradient - gradient).norm() / gradient.norm()),
        "live": float(live.float().mean()),
        "arithmetic": our_count / count,
        "applied": bool(run.applied),
        "detail": run.as_dict()["methods"]["dead_rows"]["detail"],
    }


def run(results: Results, options: Options) -> str:
    rows, faults = [], []
    for name in (*ZOO, *OTHERS):
        seen = [results.measure(f"exactness/{name}/{s}", check, name, s, options) for s in SIDES]
        errors = [own[key] for own in seen for key in ("loss_error", "gradient_error")]
        faults += [name] * (not all(error < TOLERANCE for error in errors))
        falls = all(own["arithmetic"] <= own["live"] + SLACK for own in seen)
        shares = [f"{own['arithmetic']:.0%}" for own in seen]
        rows.append([name, f"{max(errors):.0e}", *shares, "yes" if falls else "no"])
    headings = ["Model", "Error", *(f"Arithmetic, {side} padding" for side in SIDES)]
    summary = table([*headings, f"Falls with the live {seen[0]['live']:.0%}"], rows)
    if faults:
        raise SystemExit(f"{summary}\nNot as in plain PyTorch: {', '.join(faults)}")
    return summary
