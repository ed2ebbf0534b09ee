"""Brings a worker's error to the training process, and explains a worker that has died."""

import pickle
import signal
import traceback
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

_EXIT_SECONDS = 5


class PackedError(NamedTuple):
    """An error on its way from a worker. The notes go apart, since a class that pickles itself drops them."""

    pickled: bytes
    notes: list[str]

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Pack an error, with its traceback as a last note."""
        message = "".join(traceback.format_exception_only(error))
        frames = "".join(traceback.format_exception(error)).removesuffix(message)
        return cls(_pickle_error(error), [*getattr(error, "__notes__", ()), f"In a worker:\n{frames}"])

    def unpack(self) -> Exception:
        error = pickle.loads(self.pickled)
        vars(error)["__notes__"] = self.notes  # add_note would fail for a frozen dataclass
        return error


def _pickle_error(error: Exception) -> bytes:
    """Pickle an error so that it keeps its message, and its class unless that cannot be imported."""
    with suppress(Exception):
        pickled = pickle.dumps(error)
        if str(pickle.loads(pickled)) == str(error):
            return pickled
    with suppress(Exception):
        pickled = pickle.dumps(_WithoutInit(error))
        if str(error) in str(pickle.loads(pickled)):
            return pickled
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))


class _WithoutInit:
    """Unpickles as the error. Pickle itself gives the message to `__init__`, which may expect something else."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {}
        for name, value in vars(self._error).items():
            with suppress(Exception):
                attributes[name] = pickle.loads(pickle.dumps(value))
        return _new_error, (type(self._error), str(self._error), attributes)


def _new_error(kind: type[Exception], message: str, attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    Exception.__init__(error, message)
    vars(error).update(attributes)
    return error


def ended_error(process: BaseProcess) -> RuntimeError:
    """Make the error for a worker that has ended, or is about to."""
    process.join(_EXIT_SECONDS)
    code = process.exitcode or 0
    if code == -signal.SIGKILL:
        return RuntimeError(
            f"A worker (pid {process.pid}) was killed, as when memory runs out. Use fewer workers or smaller batches."
        )
    cause = f"was killed by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with the code {code}"
    return RuntimeError(
        f"A worker (pid {process.pid}) {cause}. See what it printed, or use num_workers=0 to run its work here."
    )
