"""A Ray cluster that contacts nothing beyond loopback. Import both fixtures to use `ray_cluster`."""

import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def ray_environment():
    """For this process, before it imports Ray, and for those that it starts."""
    # Not under pytest's folder, which is too long for the path of a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage reports turned off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, this makes the node 127.0.0.1. Otherwise Ray finds its address by a route to public DNS.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "TPU_VISIBLE_CHIPS": "",  # a TPU's type is looked up in the metadata service
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def ray_cluster(ray_environment):
    """Connects this process, and gives the address."""
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its environment was set"
    options = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 80 * 2**20, "include_dashboard": False}
    with ray.init("local", _node_ip_address="127.0.0.1", **options) as context:
        yield context.address_info["gcs_address"]
