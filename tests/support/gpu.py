"""A CUDA device if there is one, and else the same kernels compiled for the processor, one thread after another."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_MOST_ARGUMENTS = 12
_EMULATOR = f"""
#include <cmath>
#define __global__
#define __device__
static struct {{ unsigned x; }} blockIdx, blockDim, threadIdx;
static void atomicAdd(unsigned long long* sum, unsigned long long value) {{ *sum += value; }}
extern "C" void run(void (*kernel)({", ".join(["long"] * _MOST_ARGUMENTS)}), long blocks, long threads, long* given) {{
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            kernel({", ".join(f"given[{number}]" for number in range(_MOST_ARGUMENTS))});
}}
"""


@cache
def _library():
    from hfvision.render.gpu.renderer import source_code

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.so"
        command = ["c++", "-O2", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=_EMULATOR + source_code(), text=True, check=True)
        return ctypes.CDLL(str(path))


def emulated_launch(name, device, blocks, threads, arguments):
    given = (ctypes.c_long * _MOST_ARGUMENTS)(*arguments)
    _library().run(getattr(_library(), name), ctypes.c_long(blocks), ctypes.c_long(threads), given)


def skip_without_emulator():
    pytest.importorskip("cuda.bindings")
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
