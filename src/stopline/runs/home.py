"""The project's own folder, `.stopline/`: the default store, the evidence and the error index."""

import os
from pathlib import Path

GITIGNORE = "*\n!/workflows/\n!/workflows/**\n__pycache__/\n"


def home() -> str:
    """Its absolute path, as text, since every run asks and few need more."""
    return os.path.abspath(os.path.expanduser(os.environ.get("STOPLINE_HOME") or ".stopline"))  # noqa: PTH100, PTH111


def make_folder(folder: Path, *, ignored: bool = False) -> None:
    """Make a folder, and any above it, for the owner alone. With `ignored`, git is told to leave it out."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    # Any other folder may hold files of the user's, which must not be hidden.
    if ignored and not (folder / ".gitignore").exists() and (folder.name == ".stopline" or not any(folder.iterdir())):
        (folder / ".gitignore").write_text(GITIGNORE)


def private(path: str, flags: int) -> int:
    """An `opener` that makes files for the owner alone, and does not follow a link or wait on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def user_folder() -> str:
    """Where a user keeps what serves all their projects."""
    return f"{os.environ.get('XDG_CONFIG_HOME') or os.path.expanduser('~/.config')}/stopline"  # noqa: PTH111


def folders_up() -> list[Path]:
    """The working directory and those above it, as far as the project's root if there is one."""
    folders = [Path.cwd(), *Path.cwd().parents]
    root = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), None)
    if root is None:  # folders above could be anyone's, so only a project's own marker lets the search go up
        root = next((n for n, folder in enumerate(folders) if (folder / "pyproject.toml").exists()), 0)
    return folders[: root + 1]
