"""`doctor`: is this machine set up to run, and to record, what it is asked to? No request is sent."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from stopline.errors import StoplineError
from stopline.models import providers
from stopline.runs.control import live_status
from stopline.runs.evidence.index import ErrorIndex, Torn
from stopline.runs.home import GITIGNORE, home
from stopline.runs.stores import find_store, store_path

_EXTRAS = {"otel": "opentelemetry"}
_FULL, _LOW = 2**24, 2**29


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem", "fixed"]
    message: str
    fix: str | None = None


def examine(*, repair: bool) -> list[Finding]:
    """With `repair`, mend what can be mended without losing anything."""
    examinations: dict[str, Callable[[bool], Iterator[Finding]]] = {
        "keys": _keys,
        "store": _store,
        "permissions": _permissions,
        "disk": _disk,
        "index": _index,
        "extras": _extras,
    }
    findings: list[Finding] = []
    for name, examination in examinations.items():
        try:
            findings.extend(examination(repair))
        except StoplineError as error:
            findings.append(Finding(name, "problem", f"[{error.code}] {error.message}", error.fix))
        except OSError as error:
            findings.append(Finding(name, "problem", str(error), "Mend that by hand; --fix would have to guess."))
    return findings


def _keys(repair: bool) -> Iterator[Finding]:
    variables = sorted({f"{provider.variables}_API_KEY" for provider in providers.PROVIDERS.values()})
    present = [name for name in variables if os.environ.get(name, "").strip()]
    if model := os.environ.get("STOPLINE_MODEL"):
        providers.connect(model).check_ready()
        yield Finding("keys", "ok", f"STOPLINE_MODEL is {model}, and has what it needs")
    elif not present:
        yield Finding(
            "keys", "warning", "No provider's key is set", "Set one, such as OPENAI_API_KEY, or use a local model."
        )
    if present:
        yield Finding("keys", "ok", f"Set: {', '.join(present)}")


def _store(repair: bool) -> Iterator[Finding]:
    path, store = store_path(), find_store()
    if store is None:
        folder = _nearest_existing(path.parent)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise StoplineError("store_unavailable", f"{path} cannot be made: {folder} is not a writable folder")
        yield Finding("store", "ok", f"{path} will be made by the first run")
        return
    if damage := store.check():
        yield Finding("store", "problem", f"{path} is damaged: {'; '.join(damage)}", "Restore it from a backup.")
        return
    yield Finding("store", "ok", f"{path} is sound ({_size(path.stat().st_size)})")
    if interrupted := sum(live_status(store, run) == "interrupted" for run in store.recent(-1, status="running")):
        message = f"{interrupted} run{'s' * (interrupted > 1)} lost {'their' if interrupted > 1 else 'its'} process"
        yield Finding("store", "warning", message, "See them with: stopline runs --status interrupted")


def _permissions(repair: bool) -> Iterator[Finding]:
    folder, store = Path(home()), store_path()
    ours = [folder] if folder.name == ".stopline" else []  # any other folder may be shared on purpose
    store_files = [store.with_name(store.name + suffix) for suffix in ("", "-wal", "-shm", "-claims")]
    paths = [
        *ours,
        *(own / name for own in ours for name in ("runs", "logs")),
        *folder.glob("logs/errors.*json*"),
        *store_files,
    ]
    exposed = [path for path in paths if path.exists() and not path.is_symlink() and path.stat().st_mode & 0o077]
    for path in exposed:
        if repair:
            path.chmod(stat.S_IMODE(path.stat().st_mode) & 0o700)
        yield _mendable("permissions", repair, f"Other users can get at {path}", "warning")
    is_tracked = bool(ours) and folder.is_dir() and not (folder / ".gitignore").exists()
    if is_tracked:
        if repair:
            (folder / ".gitignore").write_text(GITIGNORE)
        yield _mendable("permissions", repair, f"Git is not told to ignore {folder}", "warning")
    if not exposed and not is_tracked:
        yield Finding("permissions", "ok", "Only you can read the store and the evidence")


def _disk(repair: bool) -> Iterator[Finding]:
    folders = {folder.stat().st_dev: folder for folder in map(_nearest_existing, (store_path().parent, Path(home())))}
    for folder in folders.values():
        free = shutil.disk_usage(folder).free
        status = "problem" if free < _FULL else "warning" if free < _LOW else "ok"
        fix = None if status == "ok" else "Free some space. Old runs go with: stopline prune"
        yield Finding("disk", status, f"{_size(free)} free at {folder}", fix)


def _index(repair: bool) -> Iterator[Finding]:
    index = ErrorIndex(Path(home()))
    if not os.path.lexists(index.path.parent):
        yield Finding("index", "ok", f"{index.path} will be made by the first failure")
        return
    try:
        index.check()
        yield Finding("index", "ok", f"{index.path} takes new rows")
    except Torn:
        kept = f"; its bytes are in {index.repair()}" if repair else ""
        yield _mendable("index", repair, f"The last line of {index.path} is torn{kept}", "problem")


def _extras(repair: bool) -> Iterator[Finding]:
    states = (
        f"{extra} is {'installed' if find_spec(module) else 'not installed'}" for extra, module in _EXTRAS.items()
    )
    yield Finding("extras", "ok", ", ".join(states))


def _mendable(check: str, is_mended: bool, message: str, status: Literal["warning", "problem"]) -> Finding:
    return Finding(check, "fixed", message) if is_mended else Finding(check, status, message, "stopline doctor --fix")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
