"""Jobs under the real torchrun. Most are slow, and run with `make chaos`."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import chaos
import psutil
import pytest
import soak
import torch
import whole_loop
from chaos import Outcome, fault
from hosts import ADDRESSES, two_hosts
from support import assert_same

from sooner.cli import main
from sooner.demo import training
from sooner.demo.data import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")


@pytest.fixture
def agents():
    """Starts torchrun agents, and ends those that a failed test leaves."""
    started = []

    def start(folder, plan, options, host=(), script=chaos):
        folder.mkdir(exist_ok=True)
        command = [*host, sys.executable, "-m", "torch.distributed.run", *options.split()]
        settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        with (folder / "stderr-agents").open("a") as log:
            command += [script.__file__, folder, json.dumps(plan)]
            started.append(subprocess.Popen(command, stderr=log, env=os.environ | settings))
        return started[-1]

    yield start
    for agent in started:
        agent.terminate()
        agent.wait(60)


def finished(folder, size, *agents):
    assert [agent.wait(400) for agent in agents] == [0] * len(agents), Outcome(
        folder, size
    ).stderr()
    return Outcome(folder, size)


def test_torchrun_replaces_a_trainer_and_restarts_after_a_dead_keeper(tmp_path, agents):
    plan = {"faults": [fault(0, 3, "backward"), fault(1, 7, "forward", "kill_keeper")]}
    options = f"--nproc-per-node 2 --max-restarts 1 --master-port {chaos.free_port()}"
    outcome = finished(tmp_path / "a", 2, agents(tmp_path / "a", plan, options))
    assert_same(outcome.results(), chaos.run(tmp_path / "b", 2).results())
    assert [event["step"] for event in outcome.events("resume")] == [7]


def wait_until(condition, folder):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, Outcome(folder, 2).stderr()
        time.sleep(0.1)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.chaos
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_torchrun_leaves_the_last_step_and_no_process(tmp_path, agents, number):
    options = f"--nproc-per-node 2 --master-port {chaos.free_port()}"
    agent = agents(tmp_path, {"steps": 10**6, "pause": 0.02}, options, script=whole_loop)
    wait_until(lambda: whole_loop.highest_commit(tmp_path) > 5, tmp_path)
    processes = psutil.Process(agent.pid).children(recursive=True)
    agent.send_signal(number)
    wait_until(lambda: all(map(has_ended, processes)), tmp_path)
    assert len(processes) == 4
    saved = Outcome(tmp_path, 2).checkpoints()[-1]
    assert saved == f"step-{whole_loop.highest_commit(tmp_path):09}"


@pytest.mark.chaos
def test_an_agent_is_lost_and_comes_back(tmp_path, agents):
    folder = tmp_path / "a"
    options = "--nnodes 1:2 --max-restarts 3 --local-addr 127.0.0.1 --rdzv-backend c10d"
    options += f" --rdzv-endpoint 127.0.0.1:{chaos.free_port()} --rdzv-conf is_host="
    # The fault holds the job at that step until the node is back.
    plan = {"steps": 60, "pause": 0.05, "faults": [fault(0, 50, "forward", "add_node")]}
    host, lost = (agents(folder, plan, f"{options}{n}", script=whole_loop) for n in (1, 0))
    wait_until(lambda: whole_loop.highest_commit(folder) > 2, folder)
    for process in [psutil.Process(lost.pid), *psutil.Process(lost.pid).children(recursive=True)]:
        process.kill()
    wait_until((folder / "fault-0-0").exists, folder)
    outcome = finished(folder, 2, host, agents(folder, plan, f"{options}0", script=whole_loop))
    assert [event["after"] for event in outcome.events("resize")] == [1, 2]
    assert not outcome.events("resume")
    expected = whole_loop.run(tmp_path / "b", 2, steps=60).results()
    torch.testing.assert_close(outcome.results(), expected, atol=1e-5, rtol=0)
    whole_loop.assert_each_sample_once_an_epoch(folder, 60)


@pytest.mark.chaos
def test_a_job_ends_while_an_agent_is_away(tmp_path, agents):
    options = "--nnodes 1:2 --local-addr 127.0.0.1 --rdzv-backend c10d"
    options += f" --rdzv-endpoint 127.0.0.1:{chaos.free_port()} --rdzv-conf is_host="
    plan = {"steps": 60, "pause": 0.05}
    host, lost = (agents(tmp_path, plan, f"{options}{n}", script=whole_loop) for n in (1, 0))
    wait_until(lambda: whole_loop.highest_commit(tmp_path) > 2, tmp_path)
    lost.kill()
    # torchrun by itself would wait five minutes for the other.
    assert host.wait(150) == 0
    assert [event["after"] for event in Outcome(tmp_path, 1).events("resize")] == [1]


@pytest.mark.chaos
def test_a_sharded_job_is_restarted_for_a_node_that_joins(tmp_path, agents):
    options = "--nnodes 1:2 --max-restarts 3 --local-addr 127.0.0.1 --rdzv-backend c10d"
    options += f" --rdzv-endpoint 127.0.0.1:{chaos.free_port()} --rdzv-conf last_call_timeout=1"
    plan = {"steps": 10**6, "pause": 0.1, "mesh_replicas": 1}
    agents(tmp_path, plan, options, script=whole_loop)
    wait_until(lambda: whole_loop.highest_commit(tmp_path) > 2, tmp_path)
    agents(tmp_path, plan, options, script=whole_loop)
    wait_until(lambda: whole_loop.trace(tmp_path, "committed")[-1]["size"] == 2, tmp_path)
    alone = [
        entry["committed"] for entry in whole_loop.trace(tmp_path, "size") if entry["size"] == 1
    ]
    assert [event["step"] for event in Outcome(tmp_path, 2).events("resume")] == alone[-1:]


@pytest.mark.chaos
def test_a_soak_of_1000_faults_of_all_kinds(tmp_path):
    jobs = soak.soak(tmp_path / "record.json", 1000)
    assert sum(sum(job["faults"].values()) for job in jobs) == 1000


@pytest.mark.chaos
def test_three_restarts_with_two_agents_whose_counts_differ(tmp_path, agents):
    faults = [
        fault(rank, step, "forward", "kill_keeper") for rank, step in ((1, 3), (1, 6), (0, 9))
    ]
    options = "--nnodes 2 --max-restarts 6 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-id job"
    options += f" --rdzv-endpoint 127.0.0.1:{chaos.free_port()}"
    both = [agents(tmp_path / "a", {"faults": faults}, options) for _ in range(2)]
    outcome = finished(tmp_path / "a", 2, *both)
    assert_same(outcome.results(), chaos.run(tmp_path / "b", 2).results())
    assert [event["step"] for event in outcome.events("resume")] == [3, 6, 9]


@pytest.mark.chaos
def test_a_whole_host_is_lost_and_no_step(tmp_path, agents):
    folder = tmp_path / "a"
    plan = {"faults": [fault(1, 5, "forward", "hang")], "launch": {"heartbeat_timeout": 1}}
    options = f"--nnodes 2 --master-addr {ADDRESSES[0]} --node-rank"
    with two_hosts() as hosts:
        first, second = (
            agents(folder, plan, f"{options} {n}", host) for n, host in enumerate(hosts)
        )
        while not (folder / "fault-0-0").exists():
            assert first.poll() is None, Outcome(folder, 2).stderr()
            time.sleep(0.1)
        # With the cable pulled first, not even a closed socket tells the other host.
        subprocess.run([*hosts[1], "ip", "link", "set", "wire", "down"], check=True)
        trainer = Outcome(folder, 2).pids(1)[0]
        keeper = Path(f"/proc/{trainer}/stat").read_text().rpartition(")")[2].split()[1]
        for pid in (second.pid, int(keeper)):
            os.kill(pid, signal.SIGKILL)
        assert first.wait(120)
        assert "Rank 1 and its keeper are gone" in Outcome(folder, 2).stderr()
    with two_hosts() as hosts:
        both = [agents(folder, plan, f"{options} {n}", host) for n, host in enumerate(hosts)]
        outcome = finished(folder, 2, *both)
    assert_same(outcome.results(), chaos.run(tmp_path / "b", 2).results())
    assert [event["step"] for event in outcome.events("resume")] == [5]


@pytest.mark.chaos
def test_a_soak_of_200_faults_loses_no_step_and_leaks_nothing(tmp_path):
    digits, steps, chance = load(None).train[:: 4000 // 800], 420, random.Random(0)
    torch.save(
        (training.to_inputs(digits.images[..., ::2, ::2]), digits.labels), tmp_path / "digits.pt"
    )
    kinds = [("forward", "kill_soon"), ("forward", "nan"), ("backward", "error")]
    kinds += [(phase, "kill") for phase in ("forward", "backward", "commit", "update", "tail")]
    kinds += [("forward", "flip_weight"), ("tail", "flip_state")]
    faults = []
    for step in range(10, 410, 2):
        phase, kind = ("backward", "freeze") if step % 100 == 0 else chance.choice(kinds)
        # Rank 3 is never killed, so that a leak would pile up in it.
        is_deadly = kind.startswith(("kill", "freeze"))
        faults.append(fault(chance.randrange(3 if is_deadly else 4), step, phase, kind))
    plan = {
        "digits": str(tmp_path / "digits.pt"),
        "steps": steps,
        "patience": 900,
        "job": {"every": 50},
    }
    outcome = chaos.run(tmp_path / "a", 4, faults=faults, launch={"heartbeat_timeout": 1}, **plan)
    assert_same(outcome.results(), chaos.run(tmp_path / "b", 4, **plan).results())
    assert len(list(outcome.folder.glob("fault-*"))) == 200
    assert not outcome.events("resume")
    attempts = [outcome.attempts(rank) for rank in range(4)]
    assert all(sorted(indices := [a[0] for a in rank]) == indices for rank in attempts)
    seen = [{index: samples for index, samples, *_ in rank} for rank in attempts]
    length = len(digits) // (4 * chaos.BATCH)
    for first in range(0, steps - length, length):
        epoch = [s for rank in seen for index in range(first, first + length) for s in rank[index]]
        assert sorted(epoch) == list(range(len(digits)))
    readings = [attempt[3] for attempt in attempts[3] if attempt[3]]
    early, late = (
        [*map(statistics.median, zip(*part, strict=True))]
        for part in (readings[3:10], readings[-7:])
    )
    print(f"bytes, threads and descriptors went from {early} to {late}")
    assert late[0] < 1.03 * early[0]
    assert late[1] <= early[1] + 1
    assert late[2] <= early[2] + 2


@pytest.mark.chaos
def test_the_demo(capfd):
    assert main(["demo", "--chaos", "--steps", "40"]) == 0
    output = "".join(capfd.readouterr())
    assert output.count("was killed by SIGKILL") == 4
    assert "the same, bit for bit" in output
