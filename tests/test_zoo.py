"""A small part of `make zoo`."""

import pytest

from benchmarks.zoo.checks import LEVELS, check

NAMES = ("ResNetV2 (timm)", "T5 (transformers)", "Llama with LoRA (peft)", "Sparse embedding")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", [*NAMES, "GAN with two optimizers"])
def test_it_learns_resumes_exactly_and_loads_into_its_own_class(options, name, level):
    outcome = check(name, level, options)
    assert not outcome["faults"], "\n".join(outcome["faults"])
    assert outcome["applied"] or outcome["skipped"]
