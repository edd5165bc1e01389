"""Stopline: agents that stop at the fault, say why, and go on from there."""

from stopline.agents import Agent
from stopline.diagnose.inspection import inspect
from stopline.diagnose.instrument import instrument
from stopline.diagnose.preflight import preflight
from stopline.errors import StepFailed, StoplineError, ToolError
from stopline.errors.redaction import secret
from stopline.runs.chance import now, random, sleep, uuid
from stopline.runs.control import cancel, get_run
from stopline.runs.events import Event
from stopline.runs.guards import Budget, Retry
from stopline.runs.run import Run
from stopline.runs.sinks import subscribe
from stopline.runs.stream import RunStream
from stopline.runs.usage import Usage
from stopline.runs.waits import Answer, Wait
from stopline.tools.approvals import ApprovalDecision, ApprovalRequest
from stopline.tools.context import ToolContext
from stopline.tools.questions import ask
from stopline.tools.steps import step
from stopline.tools.tool import Approval, Tool, tool
from stopline.workflows import Workflow, log, parallel, phase, pipeline, workflow

__all__ = [
    "Agent",
    "Answer",
    "Approval",
    "ApprovalDecision",
    "ApprovalRequest",
    "Budget",
    "Event",
    "Retry",
    "Run",
    "RunStream",
    "StepFailed",
    "StoplineError",
    "Tool",
    "ToolContext",
    "ToolError",
    "Usage",
    "Wait",
    "Workflow",
    "ask",
    "cancel",
    "get_run",
    "inspect",
    "instrument",
    "log",
    "now",
    "parallel",
    "phase",
    "pipeline",
    "preflight",
    "random",
    "secret",
    "sleep",
    "step",
    "subscribe",
    "tool",
    "uuid",
    "workflow",
]
