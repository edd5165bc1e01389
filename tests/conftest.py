import os

import pytest
from support.project import Project
from support.provider import FakeProvider

WIRES = ["openai-chat", "openai", "anthropic"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder and store, and no key, endpoint or proxy of the machine's."""
    for name in list(os.environ):
        if name.startswith("STOPLINE_") or name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as server:
        server.point_at(monkeypatch)
        yield server


@pytest.fixture(params=WIRES)
def model(request):
    return f"{request.param}:test-model"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr}"
    return report
