"""The manual's tables of trials, made of a record's measurements."""

from typing import Any

from benchmarks.harness import table

_MUON = "gpt:200:0.012"
_SHIPPED = f"{_MUON}:steepness=8:sinusoids=2"
_SMALL, _DENSE = "small-batch gpt", "dense:1000:0.016"
_SMALL_MUON = f"{_SMALL}:1000:0.003:steepness=8:sinusoids=2"
# By a table's name: the trial of each row.
ROWS = {
    "ideas for a GPT": {
        "AdamW": f"{_MUON}:hidden=adamw",
        "AdamW, for longer": "gpt:500:0.012:hidden=adamw",
        "SOAP": f"{_MUON}:hidden=soap",
        "Muon": _MUON,
        "Muon in every second update": f"{_MUON}:interval=2",
        "Muon with NorMuon's scaling of each neuron": f"{_MUON}:neuron_beta=0.95",
        "Muon with a weight decay of 0.3": f"{_MUON}:weight_decay=0.3",
        "The same, with cautious weight decay": f"{_MUON}:weight_decay=0.3:is_cautious=1",
        "Muon, and 3 times the learning rate for the head": f"{_MUON}:head=3",
        "Muon, and 4 times the learning rate for embeddings": f"{_MUON}:embeddings=4",
        "Muon with a steeper warm-up": f"{_MUON}:steepness=8",
        "Muon, and positions that start as sinusoids": f"{_MUON}:sinusoids=1",
        "Both of those": f"{_MUON}:steepness=8:sinusoids=1",
        "Both, and the higher learning rate for embeddings": (
            f"{_MUON}:steepness=8:sinusoids=1:embeddings=4"
        ),
        "**Both, with sinusoids twice as large (shipped)**": _SHIPPED,
        "The same, with Muon's steps 1.5 times as large": f"{_SHIPPED}:muon=1.5",
    },
    "ideas for a small batch": {
        "AdamW": f"{_SMALL}:1000:0.003:hidden=adamw",
        "AdamW, for longer": f"{_SMALL}:1300:0.003:hidden=adamw",
        "Muon in every update": _SMALL_MUON,
        "**Muon in every fourth update (shipped)**": f"{_SMALL_MUON}:interval=4:momentum=0.95",
    },
    "ideas for a dense model": {
        "AdamW": f"{_DENSE}:hidden=adamw",
        "AdamW, for longer": "dense:2000:0.016:hidden=adamw",
        "SOAP": f"{_DENSE}:hidden=soap",
        "Muon in every second update, with 3 times its usual steps": (
            f"{_DENSE}:steepness=8:muon=3:interval=2:momentum=0.9"
        ),
    },
}
TRIALS = [trial for rows in ROWS.values() for trial in rows.values()]


def trials(name: str, measurements: dict[str, Any]) -> str:
    rows = [
        [label, trial.split(":")[1], f"{found['seconds']:.0f}", f"{found['loss']:.3f}"]
        for label, trial in ROWS[name].items()
        for found in [measurements[trial]]
    ]
    return table(["Trial", "Steps", "Seconds", "Validation loss"], rows)
