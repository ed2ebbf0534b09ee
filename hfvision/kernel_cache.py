"""Keeps compiled kernels on disk, and lets worker processes get them from their parent.

Numba's own cache does not read a folder that it cannot write, and checks nothing that it reads. Its index also gives
out numbers for data files without a lock, so two processors that save at once can be left with each other's code.
Here there is no index. Each entry is one file with a checksum, named after all that its code depends on.

Importing this module does not load Numba.
"""

import atexit
import importlib
import logging
import os
import pickle
import socket
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

_CHECKSUM_BYTES = 16

kernels: dict[str, Any] = {}
"""The kernels of the modules that have been imported, by their full names."""
unsaved: dict[str, bytes] = {}
"""The entries that no folder would take, by their file names."""

_parent: "ParentLink | None" = None
_last_compiled = float("-inf")


def cache_folders() -> list[Path]:
    """Return the folders in which entries are looked for. A new one goes into the first that takes it."""
    from numba import config

    first = Path(config.CACHE_DIR, "hfvision") if config.CACHE_DIR else Path(__file__).with_name("__pycache__")
    try:
        return [first, Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hfvision", "kernels")]
    except RuntimeError:  # the user has no home
        return [first]


def _checksum(file_name: str, entry: bytes) -> bytes:
    return xxhash.xxh3_128_digest(file_name.encode() + entry)


def _read(file_name: str) -> bytes | None:
    for folder in cache_folders():
        with suppress(OSError):
            stored = (folder / file_name).read_bytes()
            if stored[:_CHECKSUM_BYTES] == _checksum(file_name, entry := stored[_CHECKSUM_BYTES:]):
                return entry
    return unsaved.get(file_name)


def _write(file_name: str, entry: bytes) -> None:
    for folder in cache_folders():
        partial = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(file_name, entry) + entry)
            partial.replace(folder / file_name)
            return
        except OSError:
            with suppress(OSError):
                partial.unlink()
    unsaved[file_name] = entry


def _stored_names() -> Iterator[str]:
    for folder in cache_folders():
        with suppress(OSError):
            yield from (path.name for path in folder.glob("*.nbc"))


@cache  # so that it is said once
def _announce() -> None:
    message = "hfvision: compiling kernels, which takes some seconds. `hfvision compile` does it ahead."
    logging.getLogger("hfvision").info(message)


class KernelCache:
    """Takes the place of Numba's cache in one kernel. Numba calls it with its compiler lock held."""

    def __init__(self, name: str, source_digest: str) -> None:
        self._name = name
        self._source_digest = source_digest

    @property
    def cache_path(self) -> str:
        return str(cache_folders()[0])

    def prefix(self) -> str:
        """Return how the file names begin that are for this source, these libraries and this processor."""
        import llvmlite
        import numba

        processor = kernels[self._name].targetctx.codegen().magic_tuple()
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        setting = self._source_digest, processor, versions, numba.config.BOUNDSCHECK, int(numba.config.OPT)
        return f"{self._name}-{xxhash.xxh3_64_hexdigest(repr(setting).encode())}-"

    def file_name(self, argument_types: tuple[Any, ...]) -> str:
        return f"{self.prefix()}{xxhash.xxh3_64_hexdigest(str(argument_types).encode())}.nbc"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compiled kernel, or None to have Numba compile it."""
        from numba.core.compiler import CompileResult
        from numba.core.sigutils import normalize_signature

        target_context.refresh()
        argument_types = tuple(normalize_signature(signature)[0])
        entry = _read(self.file_name(argument_types))
        if entry is None and _parent is not None:
            entry = _parent.ask(self._name, argument_types)
        if entry is not None:
            with suppress(Exception):  # such as for a class that has moved. Compiling replaces the entry
                return CompileResult._rebuild(target_context, *pickle.loads(entry)[1])
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        from numba.core.serialize import dumps
        from numba.core.sigutils import normalize_signature

        if not compiled.library.has_dynamic_globals:  # which are addresses in this process
            argument_types = tuple(normalize_signature(signature)[0])
            _write(self.file_name(argument_types), dumps((argument_types, compiled._reduce())))

    def flush(self) -> None:
        """Do nothing, since an entry cannot go out of date."""


def add_cache(kernel: Any, source_digest: str) -> None:
    """Make a Numba function keep its code here."""
    if kernel.__qualname__ != kernel.__name__:
        raise TypeError(f"A kernel is found by its name. Define {kernel.__qualname__} at the top level of its module.")
    name = f"{kernel.__module__}.{kernel.__name__}"
    kernel._cache = KernelCache(name, source_digest)
    kernels[name] = kernel


def load_cached_kernels() -> None:
    """Load Numba and the kernels that are in the cache, for forked workers to share. Compile none."""
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target

    with global_compiler_lock:
        cpu_target.target_context.refresh()
    for file_name in sorted(_stored_names()):
        name = file_name.partition("-")[0]
        module = name.rpartition(".")[0]
        with suppress(Exception):  # the entry may be another release's
            if module.startswith("hfvision."):
                importlib.import_module(module)
            if file_name.startswith(kernels[name]._cache.prefix()) and (entry := _read(file_name)):
                kernels[name].compile(pickle.loads(entry)[0])


@dataclass
class ParentLink:
    """The end of a `KernelServer` that its workers share."""

    connection: Connection
    lock: Any

    def use(self) -> None:
        """Make this process ask its parent for the kernels that are not in the cache."""
        global _parent
        _parent = self

    def ask(self, name: str, argument_types: tuple[Any, ...]) -> bytes | None:
        """Wait for a kernel's entry. Returns None if the parent has none to give."""
        with self.lock, suppress(OSError, EOFError):
            self.connection.send((name, argument_types))
            return self.connection.recv()
        return None


class KernelServer:
    """A thread that compiles each kernel when a worker first needs it. It ends with this object.

    So nothing is compiled that a pipeline does not call, and nothing twice, even where no cache can be written.
    """

    def __init__(self, make_lock: Callable[[], Any]) -> None:
        self._connection, theirs = Pipe()
        self.link = ParentLink(theirs, make_lock())
        _served.add(self._connection)
        weakref.finalize(self, hang_up, theirs, os.getpid()).atexit = False

    def start(self) -> None:
        threading.Thread(target=_serve, args=(self._connection,), name="hfvision-kernels", daemon=True).start()


def hang_up(connection: Connection, process: int) -> None:
    """End a pipe for both sides, if this is the process with that id and no fork of it."""
    if os.getpid() == process:
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)  # closing would leave it open in every fork


def has_compiled_since(moment: float) -> bool:
    """Wait for any kernel that is being compiled for a worker, and tell if one was after a `time.monotonic()`."""
    with _compiling:
        return _last_compiled > moment


def _serve(connection: Connection) -> None:
    global _last_compiled
    with connection, suppress(OSError, EOFError):
        while True:
            request = connection.recv_bytes()
            with _compiling:
                entry = _compile(request)
                _last_compiled = time.monotonic()
            connection.send(entry)


def _compile(request: bytes) -> bytes | None:
    with suppress(Exception):  # the worker then tries, and raises the error where it belongs
        name, argument_types = pickle.loads(request)
        importlib.import_module(name.rpartition(".")[0])
        kernels[name].compile(argument_types)
        return _read(kernels[name]._cache.file_name(argument_types))
    return None


def _after_fork_in_child() -> None:
    _compiling.release()
    for connection in _served:  # so that a waiting worker notices if its parent is killed
        with suppress(OSError):
            connection.close()


_served: weakref.WeakSet[Connection] = weakref.WeakSet()

# A fork in the middle of compiling would inherit locks that nobody releases, and an exit would crash in LLVM.
_compiling = threading.RLock()
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_after_fork_in_child)
atexit.register(_compiling.acquire)
