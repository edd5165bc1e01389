"""From what the user typed to a run."""

import sys

from stopline.errors import StoplineError
from stopline.errors.render import printable
from stopline.runs.control import not_found, store_with
from stopline.runs.history import CHILD_MARK
from stopline.runs.stores import Store


def find_run(typed: str) -> tuple[Store, str]:
    """The run that an id, a unique part of one, or `last` stands for."""
    store = store_with(typed, None)
    part, mark, child = typed.partition(CHILD_MARK)
    if store.summary(part):
        return store, typed
    matches = store.recent(1) if part == "last" else store.recent(6, containing=part) if part else []
    if len(matches) > 1:
        listed = ", ".join(match.id for match in matches[:5]) + (", ..." if len(matches) > 5 else "")
        raise StoplineError(
            "run_not_found", f"{part!r} is part of several run ids: {listed}", fix="Give more of the id."
        )
    if not matches:
        raise not_found(store, typed)
    if part != "last":
        print(printable(f"{part!r} is run {matches[0].id}"), file=sys.stderr)
    return store, matches[0].id + mark + child
