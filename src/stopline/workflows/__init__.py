"""Workflows: plain async functions whose steps are journaled, and what helps to write them."""

from stopline.agents.catalog import load_profile
from stopline.runs.artifacts import ArtifactRef
from stopline.runs.worktrees import Worktree
from stopline.workflows.files import import_artifact, prompt, publish, publish_file, read_artifact, workspace, worktree
from stopline.workflows.fusion import Member, fusion
from stopline.workflows.groups import GroupFailed, Slot, parallel, pipeline
from stopline.workflows.notes import log, phase
from stopline.workflows.workflow import Workflow, workflow

__all__ = [
    "ArtifactRef",
    "GroupFailed",
    "Member",
    "Slot",
    "Workflow",
    "Worktree",
    "fusion",
    "import_artifact",
    "load_profile",
    "log",
    "parallel",
    "phase",
    "pipeline",
    "prompt",
    "publish",
    "publish_file",
    "read_artifact",
    "workflow",
    "workspace",
    "worktree",
]
