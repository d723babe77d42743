"""The example under plain torchrun, on two hosts."""

import re
import subprocess
import sys
from pathlib import Path

from hosts import ADDRESSES, two_hosts

EXAMPLE = Path(__file__).parent.parent / "examples" / "many_workers.py"


def test_two_hosts_train_at_o2():
    launch = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr {ADDRESSES[0]}"
    with two_hosts() as hosts:
        agents = [
            subprocess.Popen(
                [
                    *(*host, "CUDA_VISIBLE_DEVICES=", sys.executable, *launch.split()),
                    *("--node-rank", str(index), EXAMPLE, "--steps", "120"),
                ],
                stdout=subprocess.PIPE,
                text=True,
            )
            for index, host in enumerate(hosts)
        ]
        try:
            output = "".join(agent.communicate(timeout=300)[0] for agent in agents)
        finally:
            for agent in agents:
                agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    checksums = re.findall(r"weights (\w{16})", output)
    assert checksums == checksums[:1] * 4
    assert "2 nodes of 2 workers" in output
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 50
