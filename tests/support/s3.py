"""moto's S3 server on loopback. Import both fixtures to use `s3`."""

import os
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import fsspec
import pytest


@pytest.fixture(scope="module")
def no_aws_settings():
    """No real key, profile or metadata service is looked at."""
    with pytest.MonkeyPatch.context() as patch:
        _hide_aws_settings(patch)
        yield


def _hide_aws_settings(patch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_CONFIG_FILE", os.devnull)
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture(scope="module")
def s3_server():
    """The storage options that reach it. HFVISION_TEST_S3 names a server on loopback to use instead."""
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        _hide_aws_settings(patch)
        if not (endpoint := os.environ.get("HFVISION_TEST_S3")):
            server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
            server.start()
            stack.callback(server.stop)
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        yield {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}


@pytest.fixture
def s3(s3_server):
    """`url` is a prefix in a new bucket, and `contents()` what lies under it. Also `options` and `filesystem`."""
    filesystem = fsspec.filesystem("s3", use_listings_cache=False, **s3_server)
    bucket = uuid.uuid4().hex
    filesystem.mkdir(bucket)
    prefix = f"{bucket}/shards"

    def contents():
        return {path.removeprefix(f"{prefix}/"): filesystem.cat_file(path) for path in filesystem.find(prefix)}

    return SimpleNamespace(url=f"s3://{prefix}", options=s3_server, filesystem=filesystem, contents=contents)
