"""Who drives a run on this machine: whoever holds the kernel's lock on that run's byte of one empty file.

The kernel drops a lock when its process dies and at no other time. So a dead driver loses its claim at once, a slow
one never does, and there is no heartbeat to miss. Forked children do not inherit these locks.
"""

import errno
import os
import threading
from pathlib import Path

from stopline.runs.values import digest


class Claims:
    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._held: set[str] = set()  # the kernel does not tell a process about its own locks
        self._guard = threading.Lock()

    def claim(self, run_id: str) -> bool:
        with self._guard:
            if run_id in self._held or not self._lockf(run_id, os.F_TLOCK):
                return False
            self._held.add(run_id)
            return True

    def release(self, run_id: str) -> None:
        with self._guard:
            self._lockf(run_id, os.F_ULOCK)
            self._held.discard(run_id)

    def is_claimed(self, run_id: str) -> bool:
        with self._guard:
            return run_id in self._held or not self._lockf(run_id, os.F_TEST)

    def close(self) -> None:
        os.close(self._file)

    def _lockf(self, run_id: str, command: int) -> bool:
        # 40 bits, because the offset has to be one at which common file systems can seek.
        os.lseek(self._file, int(digest(run_id.encode())[:10], 16), os.SEEK_SET)
        try:
            os.lockf(self._file, command, 1)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True
