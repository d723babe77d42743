"""Lookups through `index_select` give an embedding's own values and gradients."""

import copy

import pytest
import torch
from scripted import Loop
from support import assert_same, weights_of
from torch import nn

from sooner import methods as m


@pytest.mark.parametrize(
    ("options", "shape", "is_chosen"),
    [
        ({}, (64, 64), True),
        ({}, (8, 8), False),
        ({"padding_idx": 1}, (64, 64), False),
        ({"max_norm": 1.0}, (64, 64), False),
        ({"scale_grad_by_freq": True}, (64, 64), False),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_it_is_chosen_for_many_plain_lookups_and_changes_no_bit(
    options, shape, is_chosen, threads, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, indices = nn.Embedding(20, 3, **options), torch.randint(20, shape).T
    plain, ours = Loop(copy.deepcopy(layer)), Loop(layer, m.Lookups())
    for loop in (plain, ours):
        loop.train(indices, 3).train(indices[0, 0], 1).train(indices.int(), 1)
    assert ("lookups" in ours.applied) == is_chosen
    assert_same(weights_of(ours.model), weights_of(plain.model))
    assert ("View" in layer(indices).grad_fn.name()) == is_chosen
    with pytest.raises(IndexError):
        layer(indices - 1)
