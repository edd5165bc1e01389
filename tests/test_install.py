"""What a user gets from installing the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.wires import Say

ROOT = Path(__file__).parent.parent
NETWORK = dict(os.environ)  # from before the tests hide any proxy, and pip's settings


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "way", ["wheel", pytest.param("git", marks=pytest.mark.skipif(not shutil.which("git"), reason="needs git"))]
)
def test_an_installed_stopline_runs_an_agent_elsewhere(way, tmp_path, project, provider):
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", copy, env=NETWORK)
        (source,) = (tmp_path / "dist").iterdir()
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test"],
        ):
            run("git", *words, cwd=copy)
        source = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-compile", source, env=NETWORK)
    shutil.rmtree(copy)

    assert next(tmp_path.glob("venv/lib/*/site-packages/stopline/py.typed"))
    project.write('agent = stopline.Agent("a", model="openai:gpt-5-mini", tools=[note])')
    provider.script(Say(calls=[("note", {"line": "made"})]), "Done")
    project.cli("run", "app.py", "Go", code=3, program="venv/bin/stopline")
    state = project.json("approve", "last", program="venv/bin/stopline")
    assert (state["output"], state["usage"]["cost"] > 0, project.ledger) == ("Done", True, ["made"])
