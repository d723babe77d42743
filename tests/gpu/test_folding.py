"""Folded batches and shared prefixes on the device."""

import copy

import pytest
import torch
import torch.nn.functional as F

import sooner
from benchmarks.gpu import workloads
from sooner import methods as m

BUILDERS = [workloads.padded_encoder, workloads.folded_decoder, workloads.shared_prefix]


def prepared(build):
    """The model without dropout, and one batch on the device."""
    workload = build(toy=True)
    for module in workload.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    inputs, targets = workload.batches[0]
    inputs = {key: value.cuda() for key, value in inputs.items()}
    return workload.model.cuda().train(), inputs, None if targets is None else targets.cuda()


def stepper(model, inputs, targets, methods):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    run = sooner.boost(model, optimizer, "O0", methods=methods)

    def step():
        output = model(**inputs)
        (output.loss if targets is None else F.cross_entropy(output.logits, targets)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, run


@pytest.mark.parametrize("build", BUILDERS)
def test_a_folded_run_ends_where_the_plain_one_does(build):
    plain, *batch = prepared(build)
    folded = copy.deepcopy(plain)
    for model, methods in ((plain, []), (folded, [m.DeadRows("untimed")])):
        step, run = stepper(model, *batch, methods)
        for _ in range(4):
            step()
    assert run.applied == ["dead_rows"]
    torch.testing.assert_close(folded.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


def test_waiting_logits_keep_their_history_while_a_solved_head_freezes_layers():
    plain, *batch = prepared(workloads.padded_encoder)
    folded = copy.deepcopy(plain)
    for model, methods in ((plain, []), (folded, [m.DeadRows("untimed")])):
        step, run = stepper(model, *batch, [m.SolvedHead(depth=0.5), *methods])
        for _ in range(2):
            step()
    assert set(run.applied) == {"solved_head", "dead_rows"}
    torch.testing.assert_close(folded.bert.state_dict(), plain.bert.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("build", BUILDERS)
def test_folding_waits_only_for_the_mask_the_tokens_and_the_labels(simulation, build):
    waits = []
    for methods in ([], [m.DeadRows("untimed")]):
        step, _ = stepper(*prepared(build), methods)
        for _ in range(14):
            with simulation.watching() as seen:
                step()
        waits.append(seen.waits.total())
    assert waits[1] - waits[0] <= 2 + (build is workloads.shared_prefix)
