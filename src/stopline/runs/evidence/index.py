"""The error index: one JSON line for each failure, which many processes append to. Only whole rows ever stand in it."""

import fcntl
import io
import os
import stat
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stopline.runs.home import make_folder, private

LONGEST_ROW = 32_768
LARGEST_FILE = 1_048_576
_LOCK_WAIT = 0.5


class Refusal(OSError):
    """The index is in a state in which adding to it could do harm."""


class Torn(Refusal):
    """Its last line has no end."""


class ErrorIndex:
    def __init__(self, home: Path) -> None:
        self.path = home / "logs" / "errors.jsonl"
        self.older = self.path.with_name("errors.1.jsonl")

    def append(self, rows: Sequence[bytes]) -> list[str | None]:
        """Add rows, each of which ends in a newline. Returns, for each, why it was not added. Never raises."""
        reasons: list[str | None] = []
        try:
            with self._locked():
                for row in rows:
                    reasons.append(self._append(row))
        except OSError as error:
            reasons += [str(error)] * (len(rows) - len(reasons))
        return reasons

    def check(self) -> None:
        """Raises `OSError` if a row could not be added now."""
        with self._locked(), self._open() as file:
            self._size_if_whole(file)

    def repair(self) -> Path | None:
        """Move a torn last line to a file beside the index, and return that file."""
        with self._locked(), self._open() as file:
            file.seek(0)
            content = file.readall()
            whole = content.rfind(b"\n") + 1
            if whole == len(content):
                return None
            aside = self.path.with_name(f"errors.torn-{time.time_ns()}")
            with open(aside, "xb", opener=private) as kept:
                kept.write(content[whole:])
                kept.flush()
                os.fsync(kept.fileno())
            file.truncate(whole)
            return aside

    def _append(self, row: bytes) -> str | None:
        if len(row) > LONGEST_ROW:
            return f"the row has {len(row):,} bytes, and the most is {LONGEST_ROW:,}"
        with self._open() as file:
            is_full = os.fstat(file.fileno()).st_size + len(row) > LARGEST_FILE
        if is_full:
            with suppress(FileNotFoundError):
                _check_regular(self.older, self.older.lstat())
            self.path.replace(self.older)
        with self._open() as file:
            size = self._size_if_whole(file)
            try:
                if file.write(row) != len(row):
                    raise Refusal(f"{self.path} took only part of the row; the disk may be full")
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise
        return None

    def _size_if_whole(self, file: io.FileIO) -> int:
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            raise Torn(f"the last line of {self.path} is torn")
        return size

    @contextmanager
    def _open(self, path: Path | None = None) -> Generator[io.FileIO]:
        path = path or self.path
        with suppress(FileNotFoundError):
            _check_regular(path, path.lstat())
        with io.FileIO(path, "a+", opener=private) as file:
            _check_regular(path, os.fstat(file.fileno()))
            yield file

    @contextmanager
    def _locked(self) -> Generator[None]:
        logs = self.path.parent
        for folder in (logs.parent, logs):
            if folder.is_symlink():
                raise Refusal(f"{folder} is a symbolic link")
            make_folder(folder, ignored=folder != logs)
        with self._open(self.path.with_name("errors.jsonl.lock")) as lock:
            deadline = time.monotonic() + _LOCK_WAIT
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    holder = os.pread(lock.fileno(), 20, 0).decode(errors="replace").strip()
                    raise Refusal(f"{self.path} is locked" + (f" by process {holder}" if holder.isdigit() else ""))
                time.sleep(0.001)
            try:
                with suppress(OSError):  # only for people to read
                    lock.truncate(0)
                    lock.write(b"%d\n" % os.getpid())
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it


def _try_lock(file: io.FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _check_regular(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        raise Refusal(f"{path} is a link, or not a regular file")
