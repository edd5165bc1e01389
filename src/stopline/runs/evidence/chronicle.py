"""From a journal's entries to the documents that tell of them. Nothing here touches the disk."""

from dataclasses import dataclass, field

from stopline.errors import Failure
from stopline.runs.artifacts import answer_of, artifact_in
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Entry, Failed, Noted, Restarted, Started, Stopped, Tags
from stopline.runs.evidence import records
from stopline.runs.evidence.folder import file_name, script_of
from stopline.runs.evidence.outputs import Outputs
from stopline.runs.evidence.records import Record, known
from stopline.runs.evidence.setbacks import Setback, setback_at, stable_id
from stopline.runs.history import History, status_of
from stopline.runs.values import encode
from stopline.runs.waits import iso_time

Document = Record | list[Record] | bytes
"""JSON, JSON lines, or a run's own output, which unlike the others is not redacted."""


@dataclass(slots=True)
class Row:
    setback: Setback
    id: str
    log: str
    call: Record
    """The call's id and tags, and the paths of its documents."""


@dataclass(slots=True)
class Documents:
    """What some entries call for, in the order in which it is to be written."""

    files: dict[str, Document] = field(default_factory=dict[str, Document])
    lines: dict[str, list[Record]] = field(default_factory=dict[str, list[Record]])
    rows: list[Row] = field(default_factory=list[Row])
    results: dict[str, Record] = field(default_factory=dict[str, Record])


class Chronicle:
    """Is shown each entry just after `history` has applied it, so a document shows the run as it stood then."""

    def __init__(self, history: History, folder: str, index: str, home: str) -> None:
        self.history, self.due = history, Documents()
        self.origins: dict[str, Record] = {}
        """For each incident, the paths of the documents about the call in which it began."""
        self.runtime = f"{folder}/runtime"
        """Where the latest attempt's documents are."""
        self._folder, self._index, self._home = folder, index, home
        self._calls: dict[Effect, Record] = {}  # what is known so far of each running turn
        self._outputs: dict[Effect, Outputs] = {}  # of each run that has a folder, in this attempt

    def see(self, entry: Entry) -> None:
        if isinstance(entry, Noted):
            self._note(self.history.effects[entry.effect], entry)
        elif isinstance(entry, Started | Restarted):
            if (effect := self.history.effects[entry.effect]).record:
                self._begin(effect, entry)
        elif isinstance(entry, Completed | Failed | Stopped):
            self._end(self.history.effects[entry.effect], entry)

    def follow(self, history: History) -> None:
        """Go on with another history of the same entries."""
        self.history = history
        self._calls = {history.effects[effect.number]: facts for effect, facts in self._calls.items()}
        self._outputs = {
            history.effects[run.number]: outputs.following(history) for run, outputs in self._outputs.items()
        }

    def _begin(self, run: Effect, entry: Entry) -> None:
        assert run.record is not None
        if run is _owner(run):
            self._outputs[run] = Outputs(self.history, run, self._base(run), entry.seq)
            self.runtime = f"{self._base(self.history.root)}/runtime"
            self._log(run, entry, f"[workflow:budget] {encode(records.budget_of(run)).decode()}")
            if run.parent:
                self._log(run.parent, entry, f"[workflow:child-start] {run.start.name} {run.record.id}", run.start.tags)
            if (script := run.record.options.get("script")) and (source := script_of(script)):
                self.due.files[f"{self._base(run)}/runtime/script-{script['sha256']}.py"] = source
        if run.start.kind == "turn":
            self._calls[run] = {"began": entry.at}
            options = run.record.options
            wishes = known(
                requestedModel=options.get("model"), modelRole=options.get("role"), thinking=options.get("effort")
            )
            self._line(run, entry, "agent_start", **{"workspaceMode": "shared"} | records.call_facts(run) | wishes)

    def _note(self, effect: Effect, entry: Noted) -> None:
        data, tags, outputs = entry.data, entry.tags, self._outputs.get(_owner(effect))
        if setback := setback_at(self.history, entry):
            self._line(
                effect,
                entry,
                "error",
                **tags,
                source="script",
                errorLogPath=self._index,
                **records.failure_facts(entry.failure),
            )
            self._row(setback, entry, dict(tags))
        elif entry.name == "phase.started":
            self._line(effect, entry, "phase", **tags)
        elif entry.name == "group.started":
            self._line(effect, entry, "group_start", **tags, **data)
        elif entry.name.startswith("group."):
            self._line(effect, entry, "group_end", **tags, status=entry.name.removeprefix("group."), **data)
        elif entry.name == "effect.replayed":
            self._reuse(effect, entry)
        elif "queued" in data:
            self._line(
                effect,
                entry,
                "agent_queued",
                **tags,
                agent=data["queued"],
                label=data["label"] or data["queued"],
                replayed=False,
            )
        elif entry.name == "log.written":
            self._line(effect, entry, "log", **tags, source=data["source"], message=data["message"])
            self._calls.get(effect, Record()).update(data.get("facts", Record()))
            if outputs and "artifact" in data:
                mark = self.history.effects[int(data["artifact"])]
                self.due.files |= outputs.add(artifact_in(self.history, mark), tags)
            if outputs:
                outputs.facts |= {name: data[name] for name in ("primaryFile", "reused") if name in data}
        else:
            tag = "retry" if entry.name == "retry.scheduled" else entry.name
            self._log(
                effect, entry, f"[workflow:{tag}] {effect.start.label or effect.start.name} {encode(data).decode()}"
            )
            if "problems" in data:
                self._calls.get(effect, Record()).setdefault("repairs", []).append(data["problems"])
            if outputs and tag == "retry":
                outputs.retries += 1

    def _reuse(self, run: Effect, entry: Noted) -> None:
        assert run.record and run.parent
        if run.start.kind != "turn":
            return self._log(run.parent, entry, f"[workflow:child-skip] {run.start.name} {run.record.id}", entry.tags)
        facts = records.call_facts(run, entry.tags) | {"replayed": True, "label": entry.data["name"]}
        failure = run.outcome.failure if isinstance(run.outcome, Failed) else None
        self._line(run, entry, "agent_start", **facts)
        return self._line(run, entry, "agent_end", **facts, status=status_of(run), **records.failure_facts(failure))

    def _end(self, effect: Effect, entry: Completed | Failed | Stopped) -> None:
        setback = setback_at(self.history, entry)
        if not (setback or effect.is_run):
            return
        failure, call = setback and setback.failure, Record()
        if effect.start.kind == "turn" and (setback or isinstance(entry, Completed)):
            call = self._end_call(effect, entry, "agent_end", setback.status if setback else "completed", failure)
        elif setback and not effect.is_run:
            call = self._end_call(effect, entry, "error", setback.status, failure)
        if setback:
            self._row(setback, entry, call)
        if effect is _owner(effect):
            self._end_run(effect, entry, failure)

    def _end_call(self, effect: Effect, entry: Entry, kind: str, status: str, failure: Failure | None) -> Record:
        facts, learnt = records.call_facts(effect), self._calls.pop(effect, {})
        artifacts, call_id = f"{self._base(effect)}/runtime/artifacts", facts["callId"]
        result = f"{artifacts}/results/{call_id}/result.json"
        transcript = f"{artifacts}/transcripts/{call_id}/transcript.jsonl" if effect.is_run else None
        self.due.files[result] = records.call_result(self.history, effect, status, failure)
        if transcript:
            self.due.files[transcript] = records.transcript(self.history, effect)
        answer, outputs = None, self._outputs.get(_owner(effect))
        if status == "completed" and effect.parent and outputs:
            self.due.files |= outputs.add(answer := answer_of(self.history, effect), effect.start.tags)
        self._line(
            effect,
            entry,
            kind,
            durationMs=entry.at - learnt.pop("began", effect.start.at),
            schemaValidation=records.validation_of(effect, learnt.pop("repairs", []), failure),
            displayName=facts.get("title") or facts["label"],
            **facts | learnt | records.failure_facts(failure),
            status=status,
            source="script" if kind == "error" else None,
            usage=records.usage_of(effect),
            executedModel=records.model_of(effect),
            childTrace=transcript and {"path": transcript},
            resultArtifact=result,
            answerArtifact=answer and records.reference(answer),
            errorLogPath=self._index if failure else None,
        )
        return facts | known(resultPath=result, transcriptPath=transcript)

    def _end_run(self, run: Effect, entry: Entry, failure: Failure | None) -> None:
        assert run.record is not None
        runtime, status, outputs = f"{self._base(run)}/runtime", status_of(run), self._outputs.pop(run, None)
        origin = self.origins.get(failure.incident, {}) if failure else {}
        paths = known(
            evidencePath=origin.get("resultPath"),
            journalPath=f"{runtime}/journal.ndjson",
            errorLogPath=self._index,
            stage=origin.get("phase"),
        )
        result = self.due.results[f"{runtime}/result.json"] = records.run_result(self.history, run, failure, paths)
        if outputs and run.start.kind == "workflow":
            self.due.files |= outputs.finish()
            result |= outputs.summary(self._home)
        if status == "cancelled":
            self._log(run, entry, f"[workflow:cancelled] {run.stopped}")
        facts = {
            "code": failure and failure.code,
            "usage": records.usage_of(run),
            "durationMs": round(run.record.seconds * 1000),
        }
        self._line(run, entry, "run_end", status=status, ok=result["ok"], **facts)
        if run.parent:
            self._log(
                run.parent, entry, f"[workflow:child-end] {run.start.name} {run.record.id} {status}", run.start.tags
            )

    def _row(self, setback: Setback, entry: Entry, call: Record) -> None:
        self.origins.setdefault(setback.failure.incident, call)
        log = f"{self._base(setback.effect)}/runtime/journal.ndjson"
        self.due.rows.append(Row(setback, stable_id(self.history, f"row {entry.seq}"), log, call))

    def _log(self, effect: Effect, entry: Entry, message: str, tags: Tags | None = None) -> None:
        self._line(effect, entry, "log", **tags or Tags(), source="runtime", message=message)

    def _line(self, effect: Effect, entry: Entry, kind: str, /, **facts: object) -> None:
        record = _owner(effect).record
        line = known(ts=iso_time(entry.at), runId=record and record.id, kind=kind, **facts)
        self.due.lines.setdefault(f"{self._base(effect)}/runtime/journal.ndjson", []).append(line)

    def _base(self, effect: Effect) -> str:
        owner, attempt = _owner(effect), self.history.root.tries
        base = (
            f"{self._folder}/children/{file_name(owner.record.id)}" if owner.parent and owner.record else self._folder
        )
        return f"{base}/attempts/{attempt}" if attempt > 1 else base


def _owner(effect: Effect) -> Effect:
    """The run in whose folder an effect is told of. Workflows and the root have folders; other turns are calls."""
    while effect.parent and effect.start.kind != "workflow":
        effect = effect.parent
    return effect
