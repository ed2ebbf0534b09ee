"""Finds a local disk for the cache. On a cluster, the home folder is seldom on one."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

_MOUNTS = Path("/proc/self/mounts")
_NETWORK = re.compile(r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb3|afs|panfs|wekafs|fuse\.(?!.*overlay).*")
_MEMORY = ("tmpfs", "ramfs")
_LASTING_TEMPORARY = "/var/tmp"


def on_local_disk(folder: Path) -> Path:
    """`folder` itself, unless it is on a network file system and a folder for temporary files is on a local disk."""
    if not _NETWORK.fullmatch(_file_system(folder)):
        return folder
    for parent in map(Path, (tempfile.gettempdir(), _LASTING_TEMPORARY)):
        if not _NETWORK.fullmatch(kind := _file_system(parent)) and kind not in _MEMORY:
            own = parent / f"{folder.name}-{os.getuid()}"
            with suppress(OSError):
                own.mkdir(0o700, exist_ok=True)
                if own.lstat().st_uid == os.getuid():
                    return own
    return folder


def _file_system(folder: Path) -> str:
    """The type of the folder's file system, as Linux names it. Empty on other systems."""
    lines = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    kinds = {Path(point.replace(r"\040", " ")): kind for _, point, kind, *_ in map(str.split, lines)}
    real = folder.resolve()
    return next((kinds[point] for point in (real, *real.parents) if point in kinds), "")
