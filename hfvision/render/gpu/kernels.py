"""Compiles the CUDA kernels with NVRTC, which comes with PyTorch, and launches them."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from hfvision.codecs.jpeg import huffman, idct
from hfvision.codecs.jpeg.packing import HEAD, SEGMENT
from hfvision.render.gpu.packing import PASS, SOURCE
from hfvision.render.matrices import TOLERANCE
from hfvision.render.plans import CLIP, COLOR, CONTRAST, DRAW, HSV

GRAY_ROWS = 64
_FILES = "common.cu", "jpeg.cu", "draw.cu"
_STRUCTS = {
    "JpegHead": HEAD,
    "Segment": SEGMENT,
    "Source": SOURCE,
    "Pass": PASS,
    "Draw": DRAW,
    "Clip": CLIP,
    "Color": COLOR,
}
_C_TYPES = {
    "b1": "bool",
    "u1": "u8",
    "i2": "short",
    "u2": "u16",
    "i4": "int",
    "u4": "u32",
    "i8": "i64",
    "u8": "u64",
    "f4": "float",
    "f8": "double",
}


def source_code() -> str:
    """Join the kernels' files, after the types and constants that they share with Python."""
    sides = 1, 2, 4, 8
    lines = [
        "using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned int;",
        "using u64 = unsigned long long; using i64 = long long;",
        *(_struct(name, dtype) for name, dtype in _STRUCTS.items()),
        f"const int CONTRAST = {CONTRAST}, HSV = {HSV}, SHORT_BITS = {huffman.SHORT_BITS}, GRAY_ROWS = {GRAY_ROWS};",
        f"const double TOLERANCE = {TOLERANCE};",
        f"__device__ const u8 ZIGZAG[64] = {_initializer([8 * row + column for row, column in idct.ZIGZAG])};",
        f"__device__ const int DCT_BITS[4] = {_initializer([idct.WEIGHT_BITS[side] for side in sides])};",
        f"__device__ const int DCT_WEIGHTS[4][8][8] = {_initializer([idct.weight_matrix(side) for side in sides])};",
    ]
    return "\n".join([*lines, *(Path(__file__).with_name(name).read_text() for name in _FILES)])


def compile_kernels(capability: tuple[int, int]) -> bytes:
    """Compile the kernels into machine code for GPUs of one compute capability. This needs no GPU."""
    program = _checked(nvrtc.nvrtcCreateProgram(source_code().encode(), b"hfvision.cu", 0, [], []))
    options = [f"--gpu-architecture=sm_{capability[0]}{capability[1]}".encode()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status:
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(f"The kernels do not compile for this GPU. Use render='workers'. {log[:-1].decode()}")
    code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return bytes(code)


def launch(name: str, device: torch.device, blocks: int, threads: int, arguments: tuple[int, ...]) -> None:
    """Queue a kernel on the current stream. Its arguments all have 64 bits. `device` must be this thread's."""
    stream = torch.cuda.current_stream(device).cuda_stream
    values = arguments, (ctypes.c_int64,) * len(arguments)
    _checked(driver.cuLaunchKernel(_function(name, device), blocks, 1, 1, threads, 1, 1, 0, stream, values, 0))


@cache
def _function(name: str, device: torch.device) -> Any:
    return _checked(driver.cuModuleGetFunction(_module(device), name.encode()))


@cache
def _module(device: torch.device) -> Any:
    return _checked(driver.cuModuleLoadData(compile_kernels(torch.cuda.get_device_capability(device))))


def _checked(result: tuple[Any, ...]) -> Any:
    """Return what follows the status in the result of a CUDA call, if anything does."""
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0].name}.")
    return result[-1]


def _struct(name: str, dtype: np.dtype) -> str:
    fields = [
        f"{_C_TYPES[dtype[field].base.str[1:]]} {field}{''.join(f'[{count}]' for count in dtype[field].shape)};"
        for field in dtype.names or ()
    ]
    return f'struct {name} {{ {" ".join(fields)} }}; static_assert(sizeof({name}) == {dtype.itemsize}, "{name}");'


def _initializer(values: list[Any]) -> str:
    return str(values).replace("[", "{").replace("]", "}")
