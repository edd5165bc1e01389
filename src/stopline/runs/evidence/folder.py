"""A run's folder of evidence on disk. What is there is never changed; what is missing can be written again.

Every workflow has one, so paths are plain text here and each file costs as few system calls as it can.
"""

# ruff: noqa: PTH
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from stopline.runs.history import History
from stopline.runs.home import make_folder, private
from stopline.runs.values import digest

_MARKER = ".run"
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_scripts: dict[str, bytes] = {}


class RunFolder:
    def __init__(self, home: str, history: History) -> None:
        self._home, self._key = home, history.root.start.key
        self.path = folder_of(home, history.run_id)
        if os.path.lexists(self.path) and not self.is_ours() and not _is_empty(self.path):
            self.path += f"~{self._key}"  # the other is a namesake's from another store, or the user's own
        self.problem: OSError | None = None
        """The latest reason why something could not be written."""
        self._folders: set[str] = set()
        self._lines: dict[str, int] = {}

    def is_ours(self) -> bool:
        try:
            return os.readlink(f"{self.path}/{_MARKER}") == self._key
        except OSError:
            return False

    def write(self, path: str, content: bytes, mode: int = 0o600) -> bool:
        """Make a file, unless it is there. Returns whether it is there now."""
        try:
            self._make_room(path)
            try:
                file = os.open(path, _NEW, mode)
            except FileExistsError:
                if os.lstat(path).st_size or not content:
                    return True
                os.unlink(path)  # all that a crash left of it
                file = os.open(path, _NEW, mode)
            try:
                _write_all(file, content)
            except OSError:
                os.unlink(path)
                raise
            finally:
                os.close(file)
        except OSError as error:
            self.problem = error
            return False
        return True

    def extend(self, path: str, lines: list[bytes]) -> bool:
        """Add those of a log's lines that the file does not have yet. Returns whether it has them all now."""
        try:
            self._make_room(path)
            file = private(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
            try:
                there = self._lines.pop(path) if path in self._lines else _whole_lines(file)
                _write_all(file, b"".join(lines[there:]))
            finally:
                os.close(file)
        except OSError as error:
            self.problem = error
            return False
        self._lines[path] = len(lines)
        return True

    def _make_room(self, path: str) -> None:
        folder = path.rpartition("/")[0]
        if folder in self._folders:
            return
        if folder != self.path:
            self._make_room(folder)
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            pass
        except FileNotFoundError:
            make_folder(Path(self._home), ignored=True)
            make_folder(Path(folder))
        if folder == self.path:
            with suppress(FileExistsError):
                os.symlink(self._key, f"{folder}/{_MARKER}")  # the cheapest way to keep a few bytes, and atomic
        self._folders.add(folder)


def identify_script(path: str) -> dict[str, str] | None:
    """A source file's digest. Its content is kept, so that a run's folder gets the code that really ran."""
    try:
        content = Path(path).read_bytes()
    except OSError:
        return None
    _scripts[sha256 := hashlib.sha256(content).hexdigest()] = content
    return {"path": os.path.abspath(path), "sha256": sha256}


def script_of(script: dict[str, str]) -> bytes | None:
    if script["sha256"] not in _scripts:
        identify_script(script["path"])
    return _scripts.get(script["sha256"])


def remove_folder(home: str, history: History) -> None:
    import shutil

    folder = RunFolder(home, history)
    if folder.is_ours() and not os.path.islink(folder.path):
        shutil.rmtree(folder.path)


def has_worktrees(home: str, run_id: str) -> bool:
    return any(Path(folder_of(home, run_id), "runtime", "worktrees").glob("*"))


def folder_of(home: str, run_id: str) -> str:
    return f"{home}/runs/{file_name(run_id)}"


def file_name(run_id: str) -> str:
    """An id is the user's text, so it must not be able to name another folder."""
    name = quote(run_id, safe="@:=+,")
    name = "%2E" + name[1:] if name.startswith(".") else name
    return name if len(name) <= 200 else f"{name[:170]}-{digest(run_id.encode())}"


def _is_empty(folder: str) -> bool:
    try:
        return not os.listdir(folder)
    except OSError:
        return False


def _write_all(file: int, content: bytes) -> None:
    while content:
        content = content[os.write(file, content) :]


def _whole_lines(file: int) -> int:
    content = os.pread(file, os.fstat(file).st_size, 0)
    if content and not content.endswith(b"\n"):
        os.ftruncate(file, content.rfind(b"\n") + 1)  # a line that a crash or a full disk tore
    return content.count(b"\n")
