"""The simulated device shows the faults that the other tests rely on it to show."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("simulation")


def test_tensors_on_two_devices_do_not_mix():
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0)).tolist() == [2, 2, 2]
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + x.to(other)


@pytest.mark.parametrize(
    ("action", "launches", "waits"),
    [
        (lambda x: (x.view(2, 2).T + 1).sum(), 2, 0),
        (lambda x: x[0].item(), 0, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: x.tolist(), 1, 1),
        (lambda x: torch.tensor([1.0], device="cuda"), 1, 1),
        (lambda x: torch._foreach_neg([x, x]), 1, 0),
        (lambda x: torch._foreach_neg([x, x[::2]]), 2, 0),
    ],
)
def test_launches_and_waits_are_counted(simulation, action, launches, waits):
    x = torch.ones(4, device="cuda")
    with simulation.watching() as seen:
        action(x)
    assert (seen.launches.total(), seen.waits.total()) == (launches, waits)


def test_the_device_has_a_generator_of_its_own():
    host, own = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = nn.functional.dropout(torch.ones(64, device="cuda"))
    assert torch.get_rng_state().equal(host)
    assert not torch.cuda.get_rng_state().equal(own)
    torch.cuda.set_rng_state(own)
    assert nn.functional.dropout(torch.ones(64, device="cuda")).equal(first)


def test_a_graph_acts_only_when_it_is_replayed_and_on_its_own_memory():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) * 10
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            y[0].item()
    assert x.tolist() == [1, 1]
    for count in (2, 3):
        graph.replay()
        assert y.tolist() == [10 * count] * 2
