"""The project's own folder, `.stopline/`: the default store, the evidence and the error index."""

import os
from pathlib import Path


def home() -> str:
    """Its absolute path, as text, since every run asks and few need more."""
    return os.path.abspath(os.path.expanduser(os.environ.get("STOPLINE_HOME") or ".stopline"))  # noqa: PTH100, PTH111


def make_folder(folder: Path, *, ignored: bool = False) -> None:
    """Make a folder, and any above it, for the owner alone. With `ignored`, git is told to leave it out."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    if ignored and not any(folder.iterdir()):  # never hide files that the user keeps there
        (folder / ".gitignore").write_text("*\n")


def private(path: str, flags: int) -> int:
    """An `opener` that makes files for the owner alone, and does not follow a link or wait on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
