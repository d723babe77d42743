"""The quick, seeded part of the convergence suite."""

import dataclasses
import math

import pytest
import torch

from benchmarks.convergence import KINDS, arms
from benchmarks.convergence.__main__ import main


def score(name, arm, steps=None, **options):
    return arms.run(name, arm, 0, steps, **options)["score"]


def test_fast_beats_plain_on_a_convolutional_network_and_a_transformer():
    plain, fast = (
        sum(100 - arms.run("resnet", arm, seed, 60, bfloat16=False)["score"] for seed in range(3))
        for arm in ("plain", "fast")
    )
    # The ratio is 0.64 on one processor, but from 0.49 to 0.84 for a single seed, and another
    # processor's rounding acts as another seed does.
    assert fast < 0.85 * plain
    assert score("gpt", "fast", 60, bfloat16=False) < score("gpt", "plain", 60) - 0.1


@pytest.mark.parametrize("name", ["tabular", "lstm"])
def test_loops_that_steer_themselves_end_where_plain_ends(name):
    result = arms.run(name, "fast", 0)
    assert "bfloat16" in result["applied"]
    assert result["score"] < 1.1 * score(name, "plain")


@pytest.mark.parametrize(
    ("scores", "goal", "expected"),
    [
        ([2.0, 2.1, 1.9], "max", "better"),
        ([2.0, 2.1, 1.9], "min", "worse"),
        ([0.5, 1.2, 1.6], "min", "not shown"),
        ([1.01, 1.1, 0.92], "min", "no worse"),
        ([1.0, math.nan, 1.0], "max", "worse"),
    ],
)
def test_verdicts(scores, goal, expected):
    assert arms.verdict(scores, [1.0, 1.1, 0.9], goal, 0.05) == expected


@pytest.mark.parametrize("harm", [0, 9])
def test_the_suite_fails_if_a_level_makes_a_loop_worse(harm, tmp_path, monkeypatch, capsys):
    def train(boost):
        model = torch.nn.Linear(1, 1)
        boost(model, optimizer := torch.optim.SGD(model.parameters()), 1)
        return 1 + model.bias.item() ** 2 + harm * ("step" in vars(optimizer))

    monkeypatch.setitem(KINDS, "vae", dataclasses.replace(KINDS["vae"], train=train))
    assert main(["vae", "--out", str(tmp_path / "results.json")]) == bool(harm)
    assert (", worse |" in capsys.readouterr().out) == bool(harm)
