"""Secrets stay out of everything that is stored or shown."""

import shutil
from pathlib import Path

import pytest
from support.provider import KEY, Raw
from support.wires import Say

import stopline
from stopline.errors.redaction import redact, redact_data


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- ok", "[REDACTED:private-key] ok"),
        ("use sk-ant-api03-" + "a" * 20, "use [REDACTED:openai-key]"),
        ("ghp_" + "A" * 36, "[REDACTED:github-token]"),
        ("id AKIA" + "B" * 16, "id [REDACTED:aws-key]"),
        ("eyJa.eyJb.c-d", "[REDACTED:jwt]"),
        ("postgresql://me:p@ss@127.0.0.1/db", "postgresql://[REDACTED:connection-string]@127.0.0.1/db"),
        ("Authorization: BEARER abc.def-123", "Authorization: BEARER [REDACTED:bearer]"),
        ('DB_PASSWORD="two words" next', "DB_PASSWORD=[REDACTED:password] next"),
        ("/x?token=abc&page=2", "/x?token=[REDACTED:api-key]&page=2"),
        ("x-api-key: " + "z" * 32, "x-api-key: [REDACTED:api-key]"),
        ("tool --api-key=abc go", "tool --api-key=[REDACTED:cli-secret] go"),
        ('{"access_token": "a\\"b", "input_tokens": "5"}', '{"access_token": "[REDACTED:field]", "input_tokens": "5"}'),
        ("a task-list of 3 tokens, at http://127.0.0.1:80/a@b", "a task-list of 3 tokens, at http://127.0.0.1:80/a@b"),
    ],
)
def test_patterns(text, shown):
    assert redact(text) == shown == redact(shown)


def test_fields_and_variables(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "plain-looking")
    monkeypatch.setenv("SHORT_KEY", "none")
    data = {"a": [{"Password": 1, "apiKey": "x", "accessToken": "y", "input_tokens": 5}], "b": "none plain-looking"}
    hidden = "[REDACTED:field]"
    assert redact_data(data) == {
        "a": [{"Password": hidden, "apiKey": hidden, "accessToken": hidden, "input_tokens": 5}],
        "b": "none [REDACTED:env]",
    }


@pytest.mark.parametrize(
    "unit", ["eyJ", "token", "://a:", "-----BEGIN PRIVATE KEY-----", 'secret":"', "password='", "sk-"]
)
@pytest.mark.timeout(30)
def test_hostile_text_does_not_hang_the_redactor(unit):
    assert redact(unit * (300_000 // len(unit)) + " end")


def test_f29_neither_key_nor_credential_is_stored_or_shown(project, provider, model):
    project.write(f"""
        @stopline.tool(risk="read_only")
        def fetch(query: dict, ctx: stopline.ToolContext) -> str:
            query["credential"] = ctx.deps
            if first_time("failure"):
                raise ConnectionError(f"could not send {{query}}")
            return "data"

        credential = stopline.secret("marker-" + "of-the-tool")
        agent = stopline.Agent("a", model="{model}", tools=[fetch], deps=credential)
    """)
    provider.script(
        Say(calls=[("fetch", {"query": {"q": 1}})]), Raw({"error": {"message": f"Bad key {KEY}"}}, 401), "Done"
    )
    outputs = [project.cli("run", "app.py", "Go", code=1), project.cli("show", "last", "--json")]
    outputs += [
        project.cli("resume", "last", "--json", code=1),
        project.cli("resume", "last"),
        project.cli("show", "last"),
    ]
    assert "could not send" in outputs[0].stderr and "Bad key [REDACTED" in outputs[2].stdout
    everything = [done.stdout + done.stderr for done in outputs] + [request.text for request in provider.requests]
    everything += [path.read_bytes().decode("latin-1") for path in Path(".stopline").rglob("*") if path.is_file()]
    everything.append(repr(stopline.get_run(project.json("runs")[0]["run_id"]).events))
    assert not [text for text in everything if KEY in text or "marker-of-the-tool" in text]


def test_a_planted_key_is_in_no_message_row_span_transcript_or_repro(project, provider, monkeypatch):
    planted = {
        "environment": "plain-marker-one",
        "provider": "sk-marker" + "2" * 20,
        "argument": "marker three",
        "declared": "marker-four",
    }
    project.write("""
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

        DECLARED = stopline.secret("marker-" + "four")
        out = open("watched.txt", "a", buffering=1)
        tracing = TracerProvider()
        tracing.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
        stopline.instrument(tracing, content=True, paths=True, exceptions=True)
        stopline.subscribe(lambda event: print(event, file=out))

        def login(user: str) -> str:
            return f"{user} has {DECLARED}"

        def fetch(note: str, password: str) -> str:
            raise PermissionError(f"{note} and {password} and {DECLARED} were refused")

        agent = stopline.Agent("a", model="openai:m", tools=[login, fetch], approval="allow")
    """)
    arguments = {"note": planted["environment"], "password": planted["argument"]}
    refusal = Raw({"error": {"message": f"Bad key {planted['provider']}"}}, 401)
    provider.script(
        refusal, Say(calls=[("login", {"user": planted["environment"]})]), Say(calls=[("fetch", arguments)])
    )
    monkeypatch.setenv("SHOP_TOKEN", planted["environment"])
    outputs = [
        project.cli("run", "app.py", f"Use {planted['environment']}", code=1),
        project.cli("resume", "last", "--json", code=1),
    ]
    monkeypatch.delenv("SHOP_TOKEN")  # whoever looks into it later has another environment
    written = [path.read_text() for path in Path(".stopline/runs").rglob("*") if path.is_file()]
    shutil.rmtree(".stopline/runs")
    for words in (["why"], ["show", "last", "--prompts"], ["errors"], ["runs"], ["repro", "last", "--force"]):
        outputs += [project.cli(*words), project.cli(*words, "--json")]
    files = [Path("watched.txt"), *Path("tests").iterdir(), *Path(".stopline").glob("*/**/*.*json*")]
    everything = [done.stdout + done.stderr for done in outputs] + written + [path.read_text() for path in files]
    assert len(files) > 8 and "execute_tool fetch" in files[0].read_text() and "were refused" in outputs[2].stdout
    assert [place for place, marker in planted.items() if any(marker in text for text in everything)] == []


def test_a_secret_stays_masked_after_it_has_lost_its_name(project, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "back\\slash-marker")
    project.write("""
        def login(): return {"access_token": "result-" + "marker"}
        def use(a, b): return {}[f"{a} {b} {os.environ['DB_PASSWORD']}"]

        @stopline.workflow
        async def main(api_key: str):
            await stopline.step(use, api_key, (await stopline.step(login))["access_token"])
    """)
    outputs = [
        project.cli("run", "app.py", "input-marker", code=1),
        *(project.cli(*words) for words in (["why"], ["show", "last"], ["repro", "last"])),
    ]
    files = [*Path("tests").iterdir(), *Path(".stopline").glob("*/**/*.*json*")]
    assert "KeyError" in outputs[1].stdout
    assert "-marker" not in "".join(
        [done.stdout + done.stderr for done in outputs] + [path.read_text() for path in files]
    )
