"""Where a target is defined, so that `stopline resume` can find it again from the run alone."""

import os
from pathlib import Path
from typing import Any

import msgspec

from stopline.errors.location import caller_frame


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """Paths are relative where they can be, so that a project can be moved together with its store."""

    directory: str
    """The run's working directory, from the store's folder."""
    file: str
    """The module's file, from that directory."""
    module: str
    """Its dotted name, if it is part of a package."""
    variable: str
    profile: str = ""
    """In place of those three, its name in the agent catalog."""


class Birthplace:
    """The modules that were running when a target was made. One of them may keep it in a variable."""

    def __init__(self) -> None:
        frame = caller_frame()
        self._modules = [frame.f_globals]
        while frame := frame.f_back:
            if frame.f_code.co_name == "<module>":
                self._modules.append(frame.f_globals)
        self.profile = ""
        self.is_as_filed = False
        """The profile alone is enough to make the target again."""
        self._found: dict[tuple[str, Path], dict[str, str] | None] = {}

    def prefer(self, module: dict[str, Any]) -> None:
        self._modules.insert(0, module)
        self._found.clear()

    def origin(self, target: object, store_folder: Path) -> dict[str, str] | None:
        key = (os.getcwd(), store_folder)  # noqa: PTH109
        if key not in self._found:
            origin = self._search(target, Path(key[0]), store_folder)
            self._found[key] = origin and msgspec.to_builtins(origin)
        return self._found[key]

    def _search(self, target: object, directory: Path, store_folder: Path) -> Origin | None:
        start = os.path.relpath(directory, store_folder) if store_folder.is_relative_to(directory) else str(directory)
        for module in self._modules:
            variable = next((name for name, value in list(module.items()) if value is target), None)
            if variable and (path := module.get("__file__")):
                file, spec = Path(path).absolute(), module.get("__spec__")
                shown = str(file.relative_to(directory) if file.is_relative_to(directory) else file)
                return Origin(start, shown, spec.name if spec and spec.parent else "", variable)
        return Origin(start, "", "", "", self.profile) if self.profile and self.is_as_filed else None
