"""A review fails on its last lines. One word is mended, and the resume pays for no review again.

It reviews three files of the repository that it is in: python demo.py
"""

import json
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent))

from stage import command, heading, with_a_model  # noqa: E402

FILES = ["src/stopline/__main__.py", "src/stopline/runs/marks.py", "src/stopline/testing/clock.py"]
RIGHT, WRONG = "found.verdict", "found.verdcit"


def tell_the_story() -> None:
    source = Path("review.py").read_text()
    heading(f"1. The workflow has a typo near its end: {WRONG}.")
    Path("review.py").write_text(source.replace(RIGHT, WRONG))
    given = json.dumps({"repo": str(HERE.parent.parent), "paths": FILES})
    command(1, "stopline", "run", "review.py", "--input", given, "--id", "review-1")
    heading("2. The typo is mended. A dry run shows what a resume would do.")
    Path("review.py").write_text(source)
    command(0, "stopline", "resume", "review-1", "--dry-run")
    heading("3. The resume.")
    command(0, "stopline", "resume", "review-1")

    result = Path(".stopline/runs/review-1/attempts/2/runtime/result.json").absolute()
    replay = json.loads(result.read_text())["replay"]
    print(f"\n{result} says: {json.dumps(replay)}")
    if replay["freshCalls"] or not replay["replayedCalls"]:
        sys.exit("That is not what Stopline promises.")


if __name__ == "__main__":
    with_a_model(tell_the_story, HERE / "review.py", HERE / "review.md")
