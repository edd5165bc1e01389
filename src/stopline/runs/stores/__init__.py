"""Where journals are kept, and how a store is chosen."""

import os
import threading
from collections import deque
from pathlib import Path
from weakref import WeakValueDictionary

from stopline.errors import StoplineError
from stopline.runs.home import home, make_folder
from stopline.runs.stores.base import Store, Summary
from stopline.runs.stores.sqlite import SqliteStore

__all__ = ["Store", "Summary", "find_store", "open_store", "store_path"]

_SQLITE = "sqlite:///"

# One per file and process, because closing a second handle on a file would drop the locks of the first.
_stores: WeakValueDictionary[tuple[int, int, int], SqliteStore] = WeakValueDictionary()
_kept_open: deque[SqliteStore] = deque(maxlen=8)
_opening = threading.Lock()


def open_store(url: str | None = None) -> Store:
    """The store at `url`, else at `STOPLINE_STORE`, else in `STOPLINE_HOME` or `.stopline/`. It is made if need be."""
    path, is_home = _locate(url)
    with _opening:
        key = _key(path)
        store = _stores.get(key) if key else None
        if store is None:
            try:
                make_folder(Path(path).parent, ignored=is_home)
            except OSError as error:
                raise StoplineError(
                    "store_unavailable", f"The folder of the store {path} cannot be made: {error}"
                ) from error
            store = SqliteStore(Path(path).resolve())
            if key := _key(path):
                _stores[key] = store
                _kept_open.append(store)
        return store


def find_store(url: str | None = None) -> Store | None:
    """The same store, for a reader, who should leave no folder behind where there was none."""
    return open_store(url) if _key(_locate(url)[0]) else None


def store_path() -> Path:
    return Path(_locate(None)[0]).absolute()


def _locate(url: str | None) -> tuple[str, bool]:
    url = url or os.environ.get("STOPLINE_STORE")
    if not url:
        return f"{home()}/store.db", True
    if not isinstance(url, str) or not url.startswith(_SQLITE) or url[len(_SQLITE) :] in ("", ":memory:"):  # pyright: ignore[reportUnnecessaryIsInstance]
        fix = "Name a file as sqlite:///relative.db or sqlite:////absolute/path.db."
        raise StoplineError("store_unavailable", f"{url!r} is not the URL of a SQLite file", fix=fix)
    return os.path.expanduser(url[len(_SQLITE) :]), False  # noqa: PTH111


def _key(path: str) -> tuple[int, int, int] | None:
    try:
        file = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return os.getpid(), file.st_dev, file.st_ino
