"""From a journal's entries to the documents that tell of them. Nothing here touches the disk."""

from dataclasses import dataclass, field
from pathlib import Path

from stopline.errors import Failure
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Entry, Failed, Noted, Restarted, Started, Stopped
from stopline.runs.evidence import records
from stopline.runs.evidence.folder import file_name
from stopline.runs.evidence.records import Record, known
from stopline.runs.evidence.setbacks import Setback, setback_at, stable_id
from stopline.runs.history import History, status_of
from stopline.runs.values import encode
from stopline.runs.waits import iso_time


@dataclass(slots=True)
class Row:
    setback: Setback
    id: str
    position: int
    """Of its entry in the journal."""
    log: Path
    call: Record
    """The call's id, and the paths of its documents."""


@dataclass(slots=True)
class Documents:
    """What some entries call for, in the order in which it is to be written."""

    calls: dict[Path, Record | list[Record]] = field(default_factory=dict[Path, Record | list[Record]])
    lines: dict[Path, list[Record]] = field(default_factory=dict[Path, list[Record]])
    rows: list[Row] = field(default_factory=list[Row])
    results: dict[Path, Record] = field(default_factory=dict[Path, Record])


class Chronicle:
    """Follows a journal with a history of its own, so that each document shows the run as it stood at that entry."""

    def __init__(self, run_id: str, folder: Path, index: Path) -> None:
        self.past = History(run_id)
        self.origins: dict[str, Record] = {}
        """For each incident, the paths of the documents about the call in which it began."""
        self.runtime = folder / "runtime"
        """Where the latest attempt's documents are."""
        self._folder, self._index = folder, str(index)
        self._calls: dict[Effect, tuple[str, int]] = {}  # the id and the start of each call's latest try
        self._call_count = 0
        self._due = Documents()

    def read(self, entries: list[Entry]) -> Documents:
        self._due = Documents()
        for entry in entries:
            self.past.apply(entry)
            if isinstance(entry, Noted):
                effect = self.past.effects[entry.effect]
                tag = "retry" if entry.name == "retry.scheduled" else entry.name
                self._log(
                    effect, entry, tag, f"{effect.start.label or effect.start.name} {encode(entry.data).decode()}"
                )
            elif isinstance(entry, Started | Restarted):
                self._begin(self.past.effects[entry.effect], entry)
            elif isinstance(entry, Completed | Failed | Stopped):
                self._end(self.past.effects[entry.effect], entry)
        return self._due

    def _begin(self, effect: Effect, entry: Entry) -> None:
        if effect.record is None:
            return
        if effect is _owner(effect):
            budget = {name: limit for name, limit in effect.record.options.items() if name.startswith("budget.")}
            self._log(effect, entry, "budget", encode(budget).decode() if budget else "unbounded")
            self.runtime = self._runtime_of(self.past.root)
        if effect.start.kind == "turn":
            self._line(effect, entry, "agent_start", **records.call_facts(effect, self._new_call(effect, entry.at)))

    def _end(self, effect: Effect, entry: Completed | Failed | Stopped) -> None:
        setback = setback_at(self.past, entry)
        if not (setback or effect.is_run):
            return
        failure, call = setback and setback.failure, {}
        if effect.start.kind == "turn" and (setback or isinstance(entry, Completed)):
            call = self._end_call(effect, entry, "agent_end", setback.status if setback else "completed", failure)
        elif setback and not effect.is_run:
            self._new_call(effect, effect.start.at)
            call = self._end_call(effect, entry, "error", setback.status, failure)
        elif failure:
            facts = records.failure_facts(failure)
            self._line(effect, entry, "error", source="script", errorLogPath=self._index, **facts)
        if setback:
            self.origins.setdefault(setback.failure.incident, call)
            row_id, log = stable_id(self.past, f"row {entry.seq}"), self._runtime_of(effect) / "journal.ndjson"
            self._due.rows.append(Row(setback, row_id, len(self.past.entries) - 1, log, call))
        if effect is _owner(effect):
            self._end_run(effect, entry, failure)

    def _end_call(self, effect: Effect, entry: Entry, kind: str, status: str, failure: Failure | None) -> Record:
        call_id, began = self._calls.get(effect) or (self._new_call(effect, entry.at), entry.at)
        artifacts = self._runtime_of(effect) / "artifacts"
        result = artifacts / "results" / call_id / "result.json"
        transcript = artifacts / "transcripts" / call_id / "transcript.jsonl" if effect.is_run else None
        self._due.calls[result] = records.call_result(self.past, effect, status, failure)
        if transcript:
            self._due.calls[transcript] = records.transcript(self.past, effect)
        self._line(
            effect,
            entry,
            kind,
            **records.call_facts(effect, call_id),
            **records.failure_facts(failure),
            status=status,
            source="script" if kind == "error" else None,
            durationMs=entry.at - began,
            usage=records.usage_of(effect),
            executedModel=records.model_of(effect),
            childTrace=transcript and {"path": str(transcript)},
            resultArtifact=str(result),
            errorLogPath=self._index if failure else None,
        )
        return known(callId=call_id, resultPath=str(result), transcriptPath=transcript and str(transcript))

    def _end_run(self, run: Effect, entry: Entry, failure: Failure | None) -> None:
        runtime, status = self._runtime_of(run), status_of(run)
        origin = self.origins.get(failure.incident, {}) if failure else {}
        paths = known(
            evidencePath=origin.get("resultPath"), journalPath=str(runtime / "journal.ndjson"), errorLogPath=self._index
        )
        result = self._due.results[runtime / "result.json"] = records.run_result(self.past, run, failure, paths)
        facts = {"code": failure and failure.code, "usage": records.usage_of(run)}
        self._line(
            run,
            entry,
            "run_end",
            status=status,
            ok=result["ok"],
            durationMs=run.record and round(run.record.seconds * 1000),
            **facts,
        )

    def _new_call(self, effect: Effect, began: int) -> str:
        self._call_count += 1
        self._calls[effect] = (f"call-{self._call_count:04}", began)
        return self._calls[effect][0]

    def _log(self, effect: Effect, entry: Entry, tag: str, message: str) -> None:
        self._line(effect, entry, "log", source="runtime", message=f"[workflow:{tag}] {message}")

    def _line(self, effect: Effect, entry: Entry, kind: str, /, **facts: object) -> None:
        record = _owner(effect).record
        line = known(ts=iso_time(entry.at), runId=record and record.id, kind=kind, **facts)
        self._due.lines.setdefault(self._runtime_of(effect) / "journal.ndjson", []).append(line)

    def _runtime_of(self, effect: Effect) -> Path:
        owner, attempt = _owner(effect), self.past.root.tries
        base = self._folder / "children" / file_name(owner.record.id) if owner.parent and owner.record else self._folder
        return (base / "attempts" / str(attempt) if attempt > 1 else base) / "runtime"


def _owner(effect: Effect) -> Effect:
    """The run in whose folder an effect is told of. Workflows and the root have folders; other turns are calls."""
    return next(run for run in effect.lineage() if run.start.kind == "workflow" or run.parent is None)
