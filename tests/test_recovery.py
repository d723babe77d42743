"""Jobs that fail in many ways, each compared bit for bit with one that does not."""

import signal
import sys
import time
from pathlib import Path

import chaos
import pytest
from chaos import fault
from support import accumulating, assert_same

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="a keeper needs fork")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    known = {}

    def results(size=3, **plan):
        if (key := repr((size, plan))) not in known:
            known[key] = chaos.run(tmp_path_factory.mktemp("unbroken"), size, **plan).results()
            first, *others = known[key]
            assert_same([other["weights"] for other in others], [first["weights"]] * (size - 1))
        return known[key]

    return results


def test_a_kill_in_every_phase_from_the_first_step_to_the_last(tmp_path, unbroken):
    faults = [
        *(fault(0, 0, "forward"), fault(1, 2, "backward"), fault(2, 3, "commit", "exit")),
        *(fault(0, 4, "update"), fault(1, 6, "tail"), fault(2, 8, "forward", "kill_soon")),
        fault(0, 11, "tail"),
    ]
    outcome = chaos.run(tmp_path, faults=faults, draws=True)
    assert_same(outcome.results(), unbroken(draws=True))
    assert [rank for rank, _ in outcome.causes()] == [f["rank"] for f in faults]
    assert outcome.causes()[1:3] == [(1, "was killed by SIGKILL"), (2, "exited with status 3")]
    assert "12 steps, 7 recoveries" in outcome.stderr()
    assert [event["step"] for event in outcome.events("start") + outcome.events("resume")] == [0]
    steps = [{index: seen for index, seen, *_ in outcome.attempts(rank)} for rank in range(3)]
    for epoch in range(3):
        samples = [
            s for rank in steps for index in range(4 * epoch, 4 * epoch + 4) for s in rank[index]
        ]
        assert sorted(samples) == list(range(chaos.SAMPLES))
    assert steps[0][0] != steps[0][4]


def test_two_of_four_die_together_and_one_more_during_the_recovery(tmp_path, unbroken):
    plan = {"workers": 1, "job": {"micro_batches": 2}, "steps": 6}
    faults = [
        fault(1, 2, "forward"),
        fault(3, 2, "forward"),
        fault(1, 4, "backward"),
        fault(3, 4, "recovery"),
    ]
    outcome = chaos.run(tmp_path, 4, faults=faults, **plan)
    assert_same(outcome.results(), unbroken(4, **plan))
    assert [len(outcome.pids(rank)) for rank in range(4)] == [1, 3, 1, 3]


def test_frozen_and_hung_trainers_are_replaced_and_a_slow_one_is_not(tmp_path, unbroken):
    faults = [
        fault(0, 2, "forward", "dawdle"),
        fault(1, 4, "backward", "freeze"),
        fault(2, 7, "forward", "hang"),
    ]
    outcome = chaos.run(
        tmp_path, faults=faults, launch={"heartbeat_timeout": 1, "step_timeout": 4}, draws=True
    )
    assert_same(outcome.results(), unbroken(draws=True))
    assert outcome.causes() == [(1, "froze for 1 s"), (2, "hung for 4 s")]


@pytest.mark.parametrize("size", [2, 3])
def test_flips_nan_and_errors_cost_a_replay_and_no_process(tmp_path, unbroken, size):
    faults = [
        *(fault(0, 2, "forward", "flip_weight"), fault(1, 4, "tail", "flip_state")),
        *(fault(1, 6, "forward", "nan"), fault(0, 8, "backward", "error")),
        *(fault(1, 9, "update", "error"), fault(0, 11, "tail", "flip_weight")),
    ]
    outcome = chaos.run(tmp_path, size, faults=faults, draws=True)
    assert_same(outcome.results(), unbroken(size, draws=True))
    assert [(rank, cause.split()[1]) for rank, cause in outcome.causes()] == [
        *((0, "corrupted"), (1, "corrupted"), (1, "gradients")),
        *((0, "KeyError:"), (1, "KeyError:"), (0, "corrupted")),
    ]
    assert all(len(outcome.pids(rank)) == 1 for rank in range(size))


def test_with_nobody_to_trust_the_job_goes_back_to_its_checkpoint(tmp_path, unbroken):
    faults = [fault(0, 7, "forward", "flip_weight"), fault(1, 7, "forward", "flip_state")]
    outcome = chaos.run(tmp_path, 2, faults=faults, job={"every": 5}, draws=True)
    assert_same(outcome.results(), unbroken(2, draws=True))
    assert [event["step"] for event in outcome.events("resume")] == [5]


def test_lasting_nan_stops_the_job_or_is_skipped(tmp_path):
    faults = [fault(1, 3, "forward", "nan", times=2)]
    stopped = chaos.run(tmp_path / "stop", faults=faults)
    assert all(stopped.statuses)
    assert "LastingNaN: Step 3's gradients are not finite on rank 1" in stopped.stderr()
    assert stopped.checkpoints() == ["step-000000003"]
    skipped = chaos.run(tmp_path / "skip", faults=faults, job={"on_nan": "skip"})
    assert all(weight.isfinite().all() for weight in skipped.results()[1]["weights"].values())
    assert [(event["step"], event["ranks"]) for event in skipped.events("skipped")] == [(3, [1])]


@pytest.mark.parametrize(
    ("cause", "message", "saved"),
    [
        (fault(1, 5, "forward", "error", times=2), 'KeyError: "the user\'s own mistake"', 5),
        (fault(1, 5, "forward", times=5), "5 times in one step", 5),
        (fault(0, 5, "forward", "kill_keeper"), "", 5),
        (fault(2, 5, "forward", "sigterm"), "", 6),
    ],
    ids=["a lasting error", "a lasting crash", "a dead keeper", "SIGTERM"],
)
def test_a_job_that_must_stop_saves_first_and_resumes(tmp_path, unbroken, cause, message, saved):
    plan = {"faults": [cause], "draws": True, "workers": int(cause["kind"] == "sigterm")}
    stopped = chaos.run(tmp_path, **plan)
    assert all(stopped.statuses)
    assert message in stopped.stderr()
    assert stopped.checkpoints() == [f"step-{saved:09}"]
    assert_same(chaos.run(tmp_path, **plan).results(), unbroken(draws=True))


@pytest.mark.parametrize("every", [2, 100], ids=["periodic", "final"])
def test_a_kill_in_mid_save_harms_no_checkpoint(tmp_path, unbroken, every):
    faults = [fault(rank, None, "save") for rank in range(3)]
    outcome = chaos.run(tmp_path, faults=faults, job={"every": every}, draws=True)
    assert_same(outcome.results(), unbroken(draws=True))
    assert outcome.causes()
    assert outcome.checkpoints()[-1] == "step-000000012"


@pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")
def test_ctrl_c_leaves_no_process_behind(tmp_path):
    outcome = chaos.run(
        tmp_path, interrupt=signal.SIGINT, faults=[fault(0, 2, "forward", "hang")], workers=1
    )
    assert outcome.statuses == [130] * 3
    groups = {pid for rank in range(3) for pid in outcome.pids(rank)}

    def survivors():
        for path in Path("/proc").glob("[0-9]*/stat"):
            try:
                state, _, group = path.read_text().rpartition(")")[2].split()[:3]
            except OSError:
                continue
            if group in groups and state != "Z":
                yield path

    deadline = time.monotonic() + 10
    while any(survivors()):
        assert time.monotonic() < deadline


_FAST = {"resizing": {}, "muon": {}, "averaging": {}, **accumulating(2)}
_NODES = {"common": {"device_number": 2}, "grad_freeze": {"freeze_p": 0.3}}


@pytest.mark.parametrize(
    "plan",
    [
        {"level": "fast", "config": _FAST},
        {"level": "O2", "config": _NODES, "scaler": True},
        {"level": "O0", "mesh": [2, 2], "config": {"muon": {}}},
    ],
    ids=["fast", "O2", "FSDP2"],
)
def test_boosted_and_sharded_jobs_recover_in_place(tmp_path, unbroken, plan):
    overflow = [fault(1, 1, "forward", "nan")] * ("scaler" in plan)
    faults = [
        fault(0, 0, "backward"),
        fault(3, 3, "update"),
        fault(2, 5, "forward", "flip_weight"),
        fault(1, 7, "forward"),
    ]
    outcome = chaos.run(tmp_path, 4, faults=overflow + faults, steps=9, **plan)
    assert_same(outcome.results(), unbroken(4, faults=overflow, steps=9, **plan))
    assert [rank for rank, _ in outcome.causes()] == [0, 3, 2, 1]
    assert not outcome.events("resume")


def test_full_sharding_falls_back_on_its_periodic_checkpoint(tmp_path, unbroken):
    plan = {"mesh": [1, 2], "steps": 8, "job": {"every": 3, "keep": 1}}
    faults = [fault(1, 4, "forward", "dawdle"), fault(1, 5, "forward")]
    assert all(chaos.run(tmp_path, 2, faults=faults, **plan).statuses)
    outcome = chaos.run(tmp_path, 2, faults=faults, **plan)
    assert_same(outcome.results(), unbroken(2, **plan))
    assert [event["step"] for event in outcome.events("resume")] == [3]
