"""Two "hosts": network namespaces that a virtual cable joins, and that reach nothing else."""

import contextlib
import os
import shutil
import subprocess

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def _hold(command):
    """A process that keeps a namespace alive until its input closes."""
    holder = subprocess.Popen(
        [*command, "sh", "-c", "echo ready; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    return holder if holder.stdout.readline() else None


@contextlib.contextmanager
def two_hosts():
    """Yields for each host the words that, put before a command, run it there."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("network namespaces need unshare, nsenter and ip")
    with contextlib.ExitStack() as stack:
        holders, entries = [], []
        for _ in ADDRESSES:
            holder = _hold([*entries[0], "unshare", "-n"] if entries else ["unshare", "-rn"])
            if holder is None:
                pytest.skip("this user may not make network namespaces")
            holders.append(stack.enter_context(holder))
            entries.append(["nsenter", "-t", str(holder.pid), "-U", "-n", "--preserve-credentials"])
        cable = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.run([*entries[0], *cable.split()]).returncode:
            pytest.skip("this kernel makes no virtual network cables")
        for entry, address in zip(entries, ADDRESSES, strict=True):
            for command in (
                f"addr add {address}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                subprocess.run([*entry, "ip", *command.split()], check=True)
        path = f"PATH={os.environ['PATH']}"
        yield [[*entry, "env", path, "GLOO_SOCKET_IFNAME=wire"] for entry in entries]
