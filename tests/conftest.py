import atexit
import multiprocessing
import os
import shutil
import socket
import tempfile
from pathlib import Path

# Before `datasets` is imported, here and in every process that a test starts.
_CACHE = tempfile.mkdtemp(prefix="hfvision-tests-")
atexit.register(shutil.rmtree, _CACHE, ignore_errors=True)
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=_CACHE)
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1")
# Ray reads this at its import, which Ultralytics may cause before the fixture in support/ray_cluster.py has run.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Tests run side by side, where torch's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis  # noqa: E402
import pytest  # noqa: E402

import hfvision  # noqa: E402
from tests.support.coco import write_official  # noqa: E402
from tests.support.gpu import emulated_launch, needs_cuda, skip_without_emulator  # noqa: E402

if os.environ.get("HFVISION_TEST_START_METHOD"):
    multiprocessing.set_start_method(os.environ["HFVISION_TEST_START_METHOD"], force=True)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def only_this_machine(monkeypatch):
    """A test whose mock does not hold must fail, and not reach the real service."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **keywords):
        if host not in (None, "", "127.0.0.1", "::1", "localhost", socket.gethostname()):
            pytest.fail(f"The test tried to reach {host}.")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HFVISION_TEST_DATA"):
        pytest.skip("HFVISION_TEST_DATA is not set")
    return Path(os.environ["HFVISION_TEST_DATA"])


@pytest.fixture(scope="session")
def coco_dir(tmp_path_factory):
    """23 train and 6 validation images in the official layout. Not to be changed."""
    return write_official(tmp_path_factory.mktemp("coco"), train=23, val=6)


@pytest.fixture(scope="session")
def shard_dir(coco_dir, tmp_path_factory):
    """`coco_dir` with masks, in several Arrow shards. Not to be changed."""
    out = tmp_path_factory.mktemp("shards")
    return hfvision.build("coco_segmentation", coco_dir, out, shard_size=20_000, progress=False)


@pytest.fixture
def root(tmp_path):
    """For a test's own dataset, with room beside it."""
    return tmp_path / "data"


@pytest.fixture(params=["arrow", "tar", "parquet"])
def container(request):
    return request.param


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=needs_cuda)])
def gpu(request, monkeypatch):
    """The name of a device on which `render="device"` runs the kernels."""
    if request.param == "cuda":
        return "cuda"
    skip_without_emulator()
    monkeypatch.setattr("hfvision.render.gpu.renderer.launch", emulated_launch)
    monkeypatch.setattr("hfvision.loader.loader.renders_on_gpu", lambda render, device: render == "device")
    return "cpu"
