"""Fakes for testing agents with no network and no waiting. The journal and the tools stay real."""

from stopline.models import Prompt
from stopline.testing.clock import FakeClock
from stopline.testing.models import FunctionModel, ScriptedModel, call
from stopline.testing.reproduce import reproduce
from stopline.workflows.lint import warn_of_unjournaled_effects

__all__ = ["FakeClock", "FunctionModel", "Prompt", "ScriptedModel", "call", "reproduce", "warn_of_unjournaled_effects"]
