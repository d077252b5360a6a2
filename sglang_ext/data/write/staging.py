"""Files that replace earlier ones only once they are complete."""

import glob
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock


class Staged:
    """A file that is written in place if nothing is there to lose, and else as `.partial`."""

    def __init__(self, name: str, resume: bool = False) -> None:
        self.is_device = os.path.exists(name) and not os.path.isfile(name)
        self.path = Path(name if self.is_device else os.path.realpath(name))
        self.partial = Path(f"{self.path}.partial")
        self.replaces = not resume and self.path.is_file() and self.path.stat().st_size > 0
        self.working = self.partial if self.replaces or self.partial.exists() else self.path

    def finish(self) -> None:
        if self.working != self.path:
            if self.path.exists():
                shutil.copymode(self.path, self.working)
            self.working.replace(self.path)
        remove_set_aside(self.partial)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Refuse a second run on one output. The system lets go of the lock if this one is killed."""
    if (staged := Staged(name)).is_device:
        yield
        return
    try:
        lock = filelock.FileLock(f"{staged.path}.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {name}") from None
    with lock:
        try:
            yield
        finally:
            Path(f"{staged.path}.lock").unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Keep what an unfinished run left, until a run has ended well."""
    names = (Path(f"{path}.earlier{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def remove_set_aside(path: Path) -> None:
    for earlier in path.parent.glob(f"{glob.escape(path.name)}.earlier[0-9]*"):
        shutil.rmtree(earlier) if earlier.is_dir() else earlier.unlink()
