"""Workflows: plain async functions whose steps are journaled."""

from stopline.workflows.questions import ask
from stopline.workflows.workflow import Workflow, workflow

__all__ = ["Workflow", "ask", "workflow"]
