"""What one attempt at a workflow has made: its artifacts, its result and a page that sums it up."""

from typing import Any

from stopline.runs.artifacts import Artifact
from stopline.runs.effects import Effect
from stopline.runs.entries import Completed, Tags
from stopline.runs.evidence.records import Record, budget_of, known, reference, usage_of
from stopline.runs.history import History, status_of
from stopline.runs.values import decode
from stopline.runs.waits import iso_time
from stopline.runs.workspace import locate

_FOLDERS = {"answer": "answers", "input": "inputs"}
_MEDIA_TYPES = {".json": "application/json", ".md": "text/markdown"}
_RESERVED = ("readme.md", "workflow-result.md")
_MOST_REFERENCES = 20


class Outputs:
    def __init__(self, history: History, run: Effect, folder: str, since: int) -> None:
        self._history, self._run, self._folder, self._since = history, run, folder, since
        self._index: list[Record] = []
        self._names: set[str] = set(_RESERVED)
        self.facts: Record = {}
        self.retries = 0

    def following(self, history: History) -> "Outputs":
        self._history, self._run = history, history.effects[self._run.number]
        return self

    def add(self, artifact: Artifact, tags: Tags) -> dict[str, Any]:
        """The files for an artifact."""
        name, content, effect = artifact.reference.name, artifact.text.encode(), artifact.effect
        unique = name if artifact.kind == "answer" else f"{artifact.reference.artifact_id}-{name}"
        relative = f"{_FOLDERS.get(artifact.kind, 'published')}/{unique}"
        self._index.append(
            known(
                **reference(artifact),
                kind=artifact.kind,
                mediaType=next((kind for suffix, kind in _MEDIA_TYPES.items() if name.endswith(suffix)), "text/plain"),
                size=len(content),
                relativePath=relative,
                provenance={"source": artifact.source}
                if artifact.source
                else "fresh"
                if effect.start.seq > self._since or effect.is_run
                else "replayed",
                createdAt=effect.outcome and iso_time(effect.outcome.at),
                callId=effect.call_id if effect.is_run else None,
                stage=tags.get("phase"),
            )
        )
        files = {f"{self._folder}/runtime/artifacts/{relative}": content}
        if artifact.kind in ("published", "primary"):
            files[f"{self._folder}/outputs/{unique if name.lower() in self._names else name}"] = content
            self._names.add(name.lower())
        return files

    def finish(self) -> dict[str, Any]:
        files: dict[str, Any] = {f"{self._folder}/outputs/README.md": self._readme().encode()}
        if self._index:
            files[f"{self._folder}/runtime/artifacts/index.json"] = {"artifacts": self._index}
        if isinstance(self._run.outcome, Completed) and (json := self._history.result(self._run)).startswith(b'"'):
            files[f"{self._folder}/outputs/workflow-result.md"] = decode(json).encode()
        return files

    def summary(self, home: str) -> Record:
        """The fields of `result.json` that only a workflow has."""
        assert self._run.record is not None
        script, attempt = self._run.record.options.get("script"), self._history.root.tries
        calls = (effect for effect in self._run.descendants() if effect.attempt == attempt)
        fresh = sum(
            effect.start.kind in ("tool", "turn")
            and effect.parent is not None
            and effect.parent.start.kind == "workflow"
            for effect in calls
        )
        fields = ("runId", "artifactId", "name", "sha256")
        return known(
            scriptIdentity=script and {"scriptSha256": script["sha256"]},
            workspaceDir=str(locate(home, self._history)) if self._history.root.start.kind == "workflow" else None,
            artifactRefs=[{name: entry[name] for name in fields} for entry in self._index[-_MOST_REFERENCES:]],
            artifactRefsOmitted=max(0, len(self._index) - _MOST_REFERENCES),
            primaryFile=self.facts.get("primaryFile"),
            replay=known(replayedCalls=None if self._run.parent else self.facts.get("reused", 0), freshCalls=fresh),
        )

    def _readme(self) -> str:
        record, usage = self._run.record, usage_of(self._run) or {}
        assert record is not None
        used = {
            "totalAgents": record.agents,
            "runtimeMs": round(record.seconds * 1000),
            "tokens": usage.get("totalTokens", 0),
            "cost": usage.get("costTotal", ""),
        }
        rows = "".join(f"| {axis} | {limit} | {used.get(axis, '')} |\n" for axis, limit in budget_of(self._run).items())
        head = f"# {self._run.start.name}\n\nStatus: {status_of(self._run)}. Retries in this attempt: {self.retries}.\n"
        return f"{head}\n| Budget | Limit | Used |\n|---|---|---|\n{rows}"
