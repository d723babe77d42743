"""A small part of `make zoo`."""

import pytest

from benchmarks.zoo.checks import LEVELS, check
from sooner.methods import REGISTRY

NAMES = ("ResNetV2 (timm)", "T5 (transformers)", "Llama with LoRA (peft)", "Sparse embedding")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", [*NAMES, "GAN with two optimizers"])
def test_it_learns_resumes_exactly_and_loads_into_its_own_class(options, name, level):
    outcome = check(name, level, options)
    assert not outcome["faults"], "\n".join(outcome["faults"])
    verdicts = {*outcome["applied"], *outcome["skipped"]}
    assert {key for key, kind in REGISTRY.items() if level in kind.levels} <= verdicts
    if level == "O1":
        assert "grad_freeze" in outcome["applied"]
    else:
        # Autotuning may go either way on speed, but nothing may have failed.
        assert not [why for why in outcome["skipped"].values() if "fail" in why]
