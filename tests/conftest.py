import gc
import os

import pytest
import simulated
import torch

from benchmarks.harness import Options
from benchmarks.peers import import_peer
from benchmarks.workloads import save_images
from sooner.demo.data import load
from sooner.transforms import onednn

# They need a device. test_simulated_device.py runs them on the simulated one.
collect_ignore = [] if "SOONER_TEST_DEVICE" in os.environ else ["gpu"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _no_cache_of_the_user(tmp_path_factory):
    """Fixtures of a wider scope run before a test has its own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOONER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_folder(_no_cache_of_the_user, tmp_path_factory, monkeypatch):
    """No test sees the timings and records of another."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SOONER_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _switches_put_back():
    """They belong to the process, and few tests remove their runs."""
    yield
    if onednn.ONEDNN.is_held:
        gc.collect()
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.benchmark = False
    if hasattr(matmul, "fp32_precision"):
        matmul.fp32_precision = "none"


@pytest.fixture(scope="session")
def timm():
    return import_peer("timm")


@pytest.fixture(scope="session")
def torchvision():
    return import_peer("torchvision")


@pytest.fixture(scope="session")
def transformers():
    return import_peer("transformers")


@pytest.fixture(scope="session")
def options(tmp_path_factory):
    """The benchmarks', on the demo's digits."""
    images = tmp_path_factory.mktemp("benchmark") / "images.pt"
    save_images(load(None), images)
    return Options(quick=True, compile=False, device="cpu", images=images)


@pytest.fixture
def simulation(monkeypatch):
    """The counters and the settings of the simulated device."""
    if not simulated.KIND:
        pytest.skip("it needs the simulated device")
    from simulated import runtime

    monkeypatch.setattr(runtime, "settings", runtime.Settings())
    monkeypatch.setattr(runtime.shared, "capacity", runtime.shared.capacity)
    return runtime
