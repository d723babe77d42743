"""A trial finds the quicker of two set-ups through noise."""

import math
import random

import pytest

from sooner.autotune.trial import Trial


def _verdict(seed, true_ratio, noise, remaining):
    """On a machine that drifts and stalls, with batches of very different sizes."""
    rng, trial, pace = random.Random(seed), Trial(), 1.0
    while not trial.is_over(0.0, remaining):
        size, pace = rng.randint(20, 80), pace * math.exp(rng.gauss(0, noise / 4))
        seconds = (
            (10 + size) * pace * math.exp(rng.gauss(0, noise)) * (1 + 4 * (rng.random() < 0.03))
        )
        trial.add(seconds * (true_ratio if trial.is_challengers_turn else 1), size)
    return trial.estimate().log_ratio < 0, trial.pairs


@pytest.mark.parametrize("ratio", [0.9, 1 / 0.9])
def test_a_tenth_is_found_through_noise_and_batch_sizes(ratio):
    verdicts = [_verdict(seed, ratio, 0.1, 2000) for seed in range(100)]
    assert sum(wins == (ratio < 1) for wins, _ in verdicts) >= 97


def test_a_tenth_is_found_on_a_machine_that_is_busy_half_of_the_time():
    def is_found(seed):
        rng, trial = random.Random(seed), Trial()
        while not trial.is_over(0.0, 2000):
            slowdown = rng.uniform(1, 3) if rng.random() < 0.5 else rng.uniform(1, 1.05)
            trial.add(slowdown * (0.9 if trial.is_challengers_turn else 1), 1)
        return trial.estimate().log_ratio < 0

    assert sum(map(is_found, range(100))) >= 95


def test_trials_end_sooner_when_the_winner_is_clear_or_the_run_is_short():
    def pairs(ratio, remaining):
        return sum(_verdict(seed, ratio, 0.1, remaining)[1] for seed in range(30)) / 30

    assert 4 <= pairs(2.0, 2000) < 0.5 * pairs(1.1, 2000)
    assert 4 < pairs(1.1, 30) < 0.8 * pairs(1.1, 20_000) < 48
