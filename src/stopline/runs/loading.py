"""Importing a target by its name, or from what a run recorded of it. No run may start meanwhile."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import msgspec

from stopline.errors import StoplineError, near
from stopline.errors.error import summarize
from stopline.errors.location import where_raised
from stopline.runs.history import History
from stopline.runs.origin import Origin
from stopline.runs.stores import Store
from stopline.runs.target import IMPORTING, Target

_NAME_IT = "Say where it is with --target app.py:name. Or record an answer with --no-resume, and resume from Python."


def load_target(typed: str) -> Target[Any]:
    """`app.py:name` or `package.module:name`. The name may be left out if the module has only one target."""
    source, _, variable = typed.rpartition(":") if ":" in typed and not typed.endswith(".py") else (typed, "", "")
    if source.endswith(".py") or "/" in source:
        return _pick(_import_file(Path(source)), variable)
    return _pick(_import_module(source, Path.cwd()), variable)


def recorded_target(store: Store, history: History) -> Target[Any]:
    """The target that started a run. The process moves to the folder that it was started in."""
    origin = origin_of(history)
    move_to(store, origin)
    try:
        return target_at(Path(origin.file).absolute(), origin.module, origin.variable)
    except StoplineError as error:
        if error.code == "target_not_found":
            raise StoplineError(error.code, error.message, fix=_NAME_IT, run_id=history.run_id) from None
        raise


def move_to(store: Store, origin: Origin) -> None:
    directory = store.folder / origin.directory
    if directory.is_dir():
        os.chdir(directory)  # where its tools' relative paths lead


def origin_of(history: History) -> Origin:
    root = history.root
    if not (recorded := root.record and root.record.options.get("origin")):
        message = f"{root.start.name} was not in a variable at the top of a module, so it cannot be found from the run"
        raise StoplineError("target_not_found", message, fix=_NAME_IT, run_id=history.run_id)
    return msgspec.convert(recorded, Origin)


def target_at(file: Path, module: str, variable: str, *, preferred: str = "") -> Target[Any]:
    """`module` is the file's dotted name if it is part of a package, and otherwise empty."""
    if not module:
        return _pick(_import_file(file), variable, preferred)
    return _pick(_import_module(module, file.parents[module.count(".") + (file.name == "__init__.py")]), variable)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        siblings = (str(other) for other in path.parent.glob("*.py"))
        raise StoplineError("target_not_found", f"There is no file {path}.{near(str(path), siblings)}")
    path = path.absolute()
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_target"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    # Compiled afresh, as Python does with a script: cached bytecode can miss an edit made within the same second.
    _guarded(lambda: exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module)), path.name)
    return module


def _import_module(name: str, root: Path) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise StoplineError("target_not_found", f"{name!r} is neither a Python file nor a module")
    sys.path.insert(0, str(root))
    _guarded(lambda: importlib.import_module(name), name)
    return sys.modules[name]


def _guarded(load: Callable[[], object], name: str) -> None:
    token = IMPORTING.set(True)
    try:
        load()
    except StoplineError as error:
        raise error.at(where_raised(error)) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise StoplineError("target_not_found", f"There is no module {error.name}") from None
        is_in_package = isinstance(error, ImportError) and name.endswith(".py")
        fix = (
            "Install what it needs. If the file is part of a package, name it as package.module:name."
            if is_in_package
            else None
        )
        raise StoplineError(
            "target_import_failed", f"Importing {name} raised {summarize(error)}", fix=fix, cause=error
        ) from error
    finally:
        IMPORTING.reset(token)


def _pick(module: ModuleType, variable: str, preferred: str = "") -> Target[Any]:
    targets = {name: cast("Target[Any]", value) for name, value in vars(module).items() if isinstance(value, Target)}
    if not variable:  # a file with one workflow is for running that, whatever agents it calls
        workflows = [name for name, target in targets.items() if target.kind == "workflow"]
        variable = preferred if preferred in targets else workflows[0] if len(workflows) == 1 else ""
    target = targets.get(variable) if variable or len(targets) != 1 else next(iter(targets.values()))
    if target is None:
        problem = (
            f"has no agent or workflow in a variable {variable!r}" if variable else "does not have exactly one target"
        )
        raise StoplineError("target_not_found", f"{module.__name__} {problem}. It has: {', '.join(targets) or 'none'}")
    target.birthplace.prefer(vars(module))
    return target
