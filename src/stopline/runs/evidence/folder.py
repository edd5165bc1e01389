"""A run's folder of evidence on disk. What is there is never changed; what is missing can be written again."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from stopline.runs.history import History
from stopline.runs.home import make_folder, private
from stopline.runs.stores import Store
from stopline.runs.values import digest

_MARKER = ".run"


class RunFolder:
    def __init__(self, home: Path, history: History) -> None:
        self._home, self._key = home, history.root.start.key
        self.path = folder_of(home, history.run_id)
        with suppress(OSError):
            if (self.path / _MARKER).read_text() != self._key:  # a namesake's, from another store
                self.path = self.path.with_name(f"{self.path.name}~{self._key}")
        self.problem: OSError | None = None
        """The latest reason why something could not be written."""
        self._lines: dict[Path, int] = {}

    def write(self, path: Path, content: bytes) -> bool:
        """Make a file, all at once, unless it exists. Returns whether it is there now."""
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        try:
            if not path.exists():
                self._make_room(path)
                with open(draft, "xb", opener=private) as file:
                    file.write(content)
                draft.replace(path)
        except OSError as error:
            self.problem = error
            with suppress(OSError):
                draft.unlink()
            return False
        return True

    def extend(self, path: Path, lines: list[bytes]) -> bool:
        """Add those of a log's lines that the file does not have yet. Returns whether it has them all now."""
        try:
            self._make_room(path)
            with open(path, "a+b", opener=private) as file:
                if path not in self._lines:
                    file.seek(0)
                    content = file.read()
                    if not content.endswith(b"\n"):
                        file.truncate(content.rfind(b"\n") + 1)  # a line that a crash or a full disk tore
                    self._lines[path] = content.count(b"\n")
                file.write(b"".join(lines[self._lines.pop(path) :]))
            self._lines[path] = len(lines)
        except OSError as error:
            self.problem = error
            return False
        return True

    def _make_room(self, path: Path) -> None:
        if not path.parent.is_dir():
            make_folder(self._home, ignored=True)
            make_folder(path.parent)
            self.write(self.path / _MARKER, self._key.encode())


def remove_folders(home: Path, store: Store, run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        if folder_of(home, run_id).exists():
            folder = RunFolder(home, History(run_id, store.pages(run_id)[:1])).path  # and not a namesake's
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)


def folder_of(home: Path, run_id: str) -> Path:
    return home / "runs" / file_name(run_id)


def file_name(run_id: str) -> str:
    """An id is the user's text, so it must not be able to name another folder."""
    name = quote(run_id, safe="@:=+,")
    name = "%2E" + name[1:] if name.startswith(".") else name
    return name if len(name) <= 200 else f"{name[:170]}-{digest(run_id.encode())}"
