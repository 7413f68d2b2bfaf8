"""The cache folder, which tuned choices and cubins share, and a bounded table for what is kept in memory."""

import contextlib
import os
import tempfile
import threading
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

DRAFT_NAME = r"\.[0-9a-f]{32}\.tmp"  # of a file that a killed writer may leave

_warned_folders: set[Path] = set()


def cache_dir() -> Path:
    """Returns the folder for tuned choices and compiled kernels: `PYCUBLASLT_CACHE_DIR`, or the user's cache folder."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pycublaslt")
    return Path(os.path.expanduser(os.environ.get("PYCUBLASLT_CACHE_DIR") or default))


def read(name: str, limit: int) -> bytes:
    """Returns at most `limit` bytes of a file in the cache folder, or no bytes if it cannot be read."""
    try:
        with open(cache_dir() / name, "rb") as file:
            return file.read(limit)
    except OSError:
        return b""


def publish(name: str, content: bytes) -> bool:
    """Writes a file that others see whole or not at all, and says whether it could.

    A folder that cannot take it costs one warning.
    """
    folder = cache_dir()
    path = folder / name
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
        return True
    except OSError as error:
        if folder not in _warned_folders:
            _warned_folders.add(folder)
            warnings.warn(
                f"pycublaslt cannot write to its cache folder {folder} ({error}), so tuned choices and kernels last "
                "only for this process; set PYCUBLASLT_CACHE_DIR to a writable folder",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_writable() -> None:
    """Raises `OSError` if the cache folder cannot be written, before work whose only purpose is to fill it."""
    (folder := cache_dir() / "plans").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"\0")


class Memo(OrderedDict[Key, Value]):
    """Forgets its oldest entry when full. Reading is a plain dictionary's, and takes no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = threading.RLock()

    def keep(self, key: Key, value: Value) -> Value:
        with self._lock:
            self[key] = value
            if len(self) > self.capacity:
                self.popitem(last=False)
        return value

    def forget(self, unwanted: Callable[[Key], bool] = lambda key: True) -> None:
        with self._lock:
            for key in list(filter(unwanted, self)):
                del self[key]
