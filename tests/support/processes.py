import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(folder, code, *arguments, check=True):
    """Run `code` as a script in a new interpreter."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    command = [sys.executable, script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=folder)
    assert not check or result.returncode == 0, result.stderr
    return result


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1], "--nproc-per-node", ranks]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(list(map(str, command)), env=environment)


def python(*arguments, timeout=240, **variables):
    """Run a new interpreter in the project's folder, with further environment variables."""
    command, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[2]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=root, env=os.environ | variables, timeout=timeout
    )
