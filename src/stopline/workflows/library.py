"""Workflows by bare name: the project's, then the user's, then the built-in ones. Listing them runs nothing."""

import ast
from pathlib import Path

from stopline.runs.home import folders_up, user_folder


def named_workflows() -> dict[str, Path]:
    folders = [*(folder / ".stopline/workflows" for folder in folders_up()), Path(user_folder(), "workflows")]
    found: dict[str, Path] = {}
    for folder in [*folders, Path(__file__).with_name("builtin")]:
        for path in sorted(folder.glob("[!_.]*.py")):
            found.setdefault(path.stem, path)
    return found


def summary_of(path: Path) -> str:
    """The first line of the file's docstring."""
    try:
        return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
    except (OSError, SyntaxError, ValueError) as error:
        return f"(cannot be read: {error})"
