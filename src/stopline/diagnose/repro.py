"""`repro`: from a failed run to a test that fails as it did."""

import os
import re
from pathlib import Path

from stopline.diagnose import recording
from stopline.errors import StoplineError
from stopline.runs.entries import Failed
from stopline.runs.history import History
from stopline.runs.values import digest

_TEST = '''"""A recorded failure, played again offline. It passes once the code gets past that failure."""

from pathlib import Path

from stopline.testing import reproduce

HERE = Path(__file__).parent


def test_{name}() -> None:
    reproduce(
        HERE / {recording!r},
        target={target!r},
        project=HERE / {project!r},{advice}
        live=[],
    )
'''
_ADVICE = """
        # {tool!r} has side effects, so it is not run: its recorded failure stands in for it. To test a fix
        # inside it, point it at fakes and name it in `live`."""


def write_test(history: History, target: str, project: Path, folder: Path, *, force: bool) -> tuple[Path, Path]:
    """Write the test and its recording, and return their paths."""
    content, folder = recording.record(history, project), folder.absolute()
    name = re.sub(r"[^a-z0-9]+", "_", history.run_id.lower()).strip("_")[:60]
    if name != history.run_id.replace("-", "_"):  # other ids could come to the same name
        name += f"_{digest(history.run_id.encode())[:6]}"
    test, data = folder / f"test_repro_{name}.py", folder / f"repro_{name}.json"
    tool = _tool_with_side_effects(history)
    source = _TEST.format(
        name=f"run_{name}",
        recording=data.name,
        target=target,
        project=os.path.relpath(project, folder),
        advice=_ADVICE.format(tool=tool) if tool else "",
    )
    try:
        if not force and (taken := next((path for path in (test, data) if os.path.lexists(path)), None)):
            raise StoplineError("file_not_written", f"{taken} exists")
        folder.mkdir(parents=True, exist_ok=True)
        data.write_bytes(content)
        test.write_text(source, "utf-8")
    except OSError as error:
        raise StoplineError("file_not_written", f"The test cannot be written: {error}") from None
    return test, data


def _tool_with_side_effects(history: History) -> str | None:
    """The name of such a tool, if the latest failure came out of one."""
    failures = [entry for entry in history.entries if isinstance(entry, Failed)]
    incident = next(entry.failure.incident for entry in reversed(failures) if entry.effect == 0)
    starts = (history.effects[entry.effect].start for entry in failures if entry.failure.incident == incident)
    return next((start.name for start in starts if start.risk != "read_only"), None)
