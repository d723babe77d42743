"""What happens around a step: ways out, the user's own collectives, and changes of size."""

import atexit
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import chaos
import pytest
import released_job
import torch
import whole_loop
from chaos import fault
from support import assert_same

from sooner import ft
from sooner._versions import torch_is_at_least

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="a keeper needs fork")

SAMPLES = Path(__file__).parent / "samples"

averages_shards = pytest.mark.skipif(
    not torch_is_at_least("2.9"), reason="on gloo, 2.8's FSDP2 sums gradients and does not average"
)


def assert_close(outcome, expected):
    torch.testing.assert_close(outcome.results()[0], expected.results()[0], atol=1e-5, rtol=0)


def steps_of(outcome, event):
    return [entry["step"] for entry in outcome.events(event)]


@pytest.mark.parametrize(("validation", "place"), [("inside", "tail"), ("outside", "top")])
def test_a_peer_dies_in_validation_while_the_loop_is_rearranged(tmp_path, validation, place):
    plan = {"noisy": True, "validation": validation, "unfreeze": (3, place), "steps": 8}
    faults = [fault(1, 3, "validation"), fault(0, 5, "backward", "device_error")]
    faults += [fault(2, 7, "validation")]
    outcome = whole_loop.run(tmp_path / "a", faults=faults, **plan)
    assert_same(outcome.results(), whole_loop.run(tmp_path / "b", **plan).results())
    assert [rank for rank, _ in outcome.causes()] == [1, 0, 2]
    assert outcome.causes()[1][1].startswith("had a device error")
    assert not outcome.events("resume")


def test_a_validation_that_was_cut_short_is_run_again(tmp_path):
    """Or the scheduler would miss its score. The signal comes during a long one."""
    plan = {"plateau": True, "noisy": True, "stream": True, "steps": 8}
    faults = [fault(1, 2, "validation")]
    faults += [fault(rank, 5, "validation", "long_sigterm") for rank in range(2)]
    stopped = whole_loop.run(tmp_path / "a", 2, faults=faults, **plan)
    assert (stopped.statuses, stopped.checkpoints()[-1]) == ([143, 143], "step-000000006")
    resumed = whole_loop.run(tmp_path / "a", 2, faults=faults, **plan)
    assert_same(resumed.results(), whole_loop.run(tmp_path / "b", 2, **plan).results())


def _signalled_as_it_ends(folder, port, when):
    def signal_self():
        os.kill(os.getpid(), signal.SIGTERM)

    chaos.become_worker(folder, 0, 1, port)
    atexit.register(signal_self)
    try:
        ft.launch(lambda: sys.exit(7))
    finally:
        signal_self() if when == "at once" else atexit._run_exitfuncs()


@pytest.mark.parametrize("when", ["at once", "as Python shuts down"])
def test_the_launchers_sigterm_does_not_replace_a_keepers_status(tmp_path, when):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    arguments = tmp_path, store.port, when
    keeper = chaos.quick_processes().Process(target=_signalled_as_it_ends, args=arguments)
    keeper.start()
    keeper.join()
    assert keeper.exitcode == 7


def test_a_job_resumes_on_other_sizes_however_it_was_left(tmp_path):
    ways = [("validation", "error"), ("validated", "break_out"), ("validation", "quit")]
    faults = [fault(0, 2 * index + 1, *way) for index, way in enumerate(ways)]
    plan = {"unfreeze": (2, "tail"), "steps": 8}
    for number, size in enumerate((3, 2, 1, 4)):
        outcome = whole_loop.run(tmp_path / "a", size, faults=faults, launch_number=number, **plan)
    assert_close(outcome, whole_loop.run(tmp_path / "b", 1, **plan))
    assert steps_of(outcome, "resume") == steps_of(outcome, "resize") == [2, 4, 6]
    assert "from 3 to 2; the global batch is still 24" in outcome.stderr()
    whole_loop.assert_each_sample_once_an_epoch(tmp_path / "a", 8)


@averages_shards
def test_shards_are_cut_anew(tmp_path):
    faults = [fault(1, 1, "forward", "nan"), fault(0, 2, "forward", "sigterm")]
    whole_loop.run(tmp_path / "a", 3, faults=faults, mesh_replicas=1)
    outcome = whole_loop.run(tmp_path / "a", 2, mesh_replicas=1, launch_number=1, steps=6)
    assert outcome.checkpoints()[0] == "step-000000003-part-0-of-3"
    assert (1, "had gradients that were not finite") in outcome.causes()
    whole = whole_loop.run(tmp_path / "a", 1, launch_number=2, steps=8)
    assert_close(whole, whole_loop.run(tmp_path / "b", 1, steps=8))
    assert steps_of(whole, "resume") == [3, 6]
    whole_loop.assert_each_sample_once_an_epoch(tmp_path / "a", 8)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")
def test_nodes_come_and_go(tmp_path):
    faults = [fault(0, 1, "forward", "lose_node"), fault(0, 3, "forward", "add_node")]
    faults += [fault(1, 5, "validation", "silence_node"), fault(0, 7, "forward", "drain_node")]
    plan = {"unfreeze": (2, "top"), "steps": 12}
    outcome = whole_loop.run_on_nodes(tmp_path / "a", 3, faults=faults, **plan)
    assert_close(outcome, whole_loop.run(tmp_path / "b", 1, **plan))
    assert [event["after"] for event in outcome.events("resize")] == [2, 3, 2, 1]
    assert not outcome.events("resume")
    whole_loop.assert_each_sample_once_an_epoch(tmp_path / "a", 12)


@pytest.mark.parametrize(
    ("sample", "size"),
    [("ranks", 2), ("ranks", 3), pytest.param("shards", 3, marks=averages_shards)],
)
def test_a_folder_in_format_1_resumes(tmp_path, sample, size):
    shutil.copytree(SAMPLES / f"job-v1-two-{sample}", tmp_path / "a" / "checkpoints")
    plan = {"main": released_job.train, "steps": 10}
    outcome = chaos.run(tmp_path / "a", size, shards=sample == "shards", **plan)
    assert_close(outcome, chaos.run(tmp_path / "b", 2, shards=False, **plan))
    assert steps_of(outcome, "resume") == [6]
    assert ("format 1, which does not record the loader" in outcome.stderr()) == (size != 2)


@pytest.mark.parametrize("size", [2, 3])
def test_a_released_folder_in_format_2_resumes(tmp_path, size):
    shutil.copytree(SAMPLES / "job-v2-two-ranks", tmp_path / "a" / "checkpoints")
    plan = {"main": released_job.train, "steps": 10, "shards": False}
    outcome = chaos.run(tmp_path / "a", size, **plan)
    assert_close(outcome, chaos.run(tmp_path / "b", 2, **plan))
    assert steps_of(outcome, "resume") == [6]


def test_what_cannot_change_its_size_says_why(tmp_path):
    shutil.copytree(SAMPLES / "job-v1-two-shards", tmp_path / "a" / "checkpoints")
    shutil.rmtree(next((tmp_path / "a" / "checkpoints").glob("*part-1")))
    outcome = chaos.run(tmp_path / "a", 1, main=released_job.train, shards=False, steps=10)
    assert "1 of its 2 parts are here" in outcome.stderr()
    whole_loop.run(tmp_path / "b", 2, stream=True, steps=2)
    assert "its own place in a stream" in whole_loop.run(tmp_path / "b", 1, stream=True).stderr()


def _noting_reads(folder, plan):
    def note(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".distcp"):
            reads.add(Path(arguments[0]).parent.name)

    reads = set()
    sys.addaudithook(note)
    whole_loop.train(folder, plan)
    (folder / f"reads-{os.environ['RANK']}").write_text(" ".join(sorted(reads)))


@pytest.mark.chaos
def test_a_rank_reads_only_the_parts_that_overlap_its_shards(tmp_path):
    whole_loop.run(tmp_path, 4, mesh_replicas=1, steps=2)
    chaos.run(tmp_path, 2, main=_noting_reads, mesh_replicas=1, steps=2).results()
    reads = [re.findall(r"part-(\d)", (tmp_path / f"reads-{r}").read_text()) for r in range(2)]
    # Of 13 rows, the first rank now has 7, where the first two had 8.
    assert reads == [["0", "1"], ["1", "2", "3"]]
