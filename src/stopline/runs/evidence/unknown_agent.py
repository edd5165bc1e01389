"""The one row of the error index that belongs to no run: a name that the agent catalog does not have."""

import time
import uuid
from contextlib import suppress
from pathlib import Path

from stopline.errors import Failure, Trail
from stopline.runs.evidence.index import ErrorIndex
from stopline.runs.evidence.records import row_head
from stopline.runs.evidence.setbacks import one_line
from stopline.runs.home import home, make_folder, private
from stopline.runs.values import digest, encode


def file_unknown_agent(failure: Failure, name: str, entry_point: str) -> Trail:
    folder, row_id, names = Path(home()), str(uuid.uuid4()), encode(failure.details["names"])
    index, listing = ErrorIndex(folder), folder / "logs" / f"agents-{digest(names)}.json"
    row = row_head(failure, row_id, int(time.time() * 1000), "agent", "catalog_error")
    row |= {"status": "blocked", "agent": one_line(name), "label": entry_point}
    with suppress(OSError):
        make_folder(folder, ignored=True)
        make_folder(listing.parent)
        with open(listing, "wb", opener=private) as file:
            file.write(names)
        row["resultPath"] = str(listing)
    (reason,) = index.append([encode(row) + b"\n"])
    return Trail(
        None if reason else row_id,
        str(index.path),
        row.get("resultPath"),
        (f"Error index unavailable: {reason}",) if reason else (),
    )
