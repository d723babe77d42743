"""A simulated GPU, on which the code for CUDA, MPS and XPU runs in every test run.

    python -m tests.simulated cuda pytest tests/test_contract.py

device.cpp gives torch's real dispatch key a kernel for each operator, which runs the CPU's on the
same memory. So tensors are plain, values are real, and the device has its own autocast, generators,
thread of autograd and count of memory. Mixed devices raise, and MPS refuses float64. It counts the
kernels that a GPU would launch, and the places where the host would wait. A CUDA graph replays the
captured kernels on the captured memory, and a wait during a capture raises.

It is not a GPU. Its times mean nothing, it rounds as the CPU does, and its streams never overlap.
It has no cuDNN, fused attention, recurrent layers, sparse tensors, pinned memory or Inductor, and
its collectives go through gloo.
It needs a CPU build of torch on Linux and a C++ compiler, and must be installed before torch is
imported, which site/sitecustomize.py does in each process that has its `environment`.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent
# The type of device that this process simulates, if any.
KIND = os.environ.get("SOONER_SIMULATED_DEVICE")


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def why_unavailable():
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if any((_torch_folder() / f"lib/libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip", "xpu")):
        return "the simulated device needs a CPU build of torch"
    return None if shutil.which("c++") else "the simulated device needs a C++ compiler"


def library():
    """Compiles it once for each source and release of torch."""
    from filelock import FileLock

    source, torch = _HERE / "device.cpp", _torch_folder()
    facts = source.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()
    built = _HERE.parents[1] / "build" / f"simulated-{hashlib.sha256(facts).hexdigest()[:16]}.so"
    built.parent.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            partial = built.with_suffix(".partial")
            options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["c++", *options, source, *linked, "-o", partial], check=True)
            partial.rename(built)
    return built


def environment(kind):
    """For a process that has a simulated device of this type, as its children have too."""
    paths = [str(_HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "SOONER_SIMULATED_DEVICE": kind,
        "SOONER_SIMULATED_LIBRARY": str(library()),
        "SOONER_TEST_DEVICE": kind,
    }
