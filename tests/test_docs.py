"""Every example in the docs runs, against a server that calls each agent's last tool once and then answers."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
from support.official import call_ids
from support.wires import Say

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(python|console)(?: title="(.+?)")?\n(.*?)^```', re.S | re.M)
RUNNER = f"""
import asyncio, pathlib, sys
code = compile(pathlib.Path(sys.argv[1]).read_text(), sys.argv[1], "exec", flags={ast.PyCF_ALLOW_TOP_LEVEL_AWAIT})
if awaitable := eval(code):
    asyncio.run(awaitable)
"""


def example_of(schema):
    if schema["type"] == "object":
        return {name: example_of(member) for name, member in schema["properties"].items()}
    return {"string": "A1001", "integer": 4200, "boolean": True}[schema["type"]]


def obliging(request):
    body = request.body
    if body.get("tools") and not call_ids(body)[0]:
        tool = body["tools"][-1]
        return Say(calls=[(tool["name"], example_of(tool["parameters"]))])
    return Say(json.dumps(example_of(body["text"]["format"]["schema"])) if "text" in body else "Done.")


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, project, provider):
    provider.script(obliging)
    program = ""
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            program += text
        else:
            for command, code in re.findall(r"^\$ stopline (.*?)(?: +# exit (\d+))?$", text, re.M):
                project.cli(*shlex.split(command), code=int(code or 0))
    Path("examples.py").write_text(program)
    assert project.python("-W", "error", "-c", RUNNER, "examples.py").stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings


def test_the_readme_shows_what_why_prints(project, provider):
    readme = (ROOT / "README.md").read_text()
    source = BLOCK.search(readme)[3]
    Path("shop.py").write_text(re.sub(r'return f"Refunded.*', 'raise TimeoutError("no answer from the bank")', source))
    provider.script(obliging)
    project.cli("run", "shop.py", "Refund order A1001", "--id", "ticket-7", code=3)
    project.cli("approve", "ticket-7", code=1)
    assert f"$ stopline why\n{project.cli('why').stdout}```" in readme
