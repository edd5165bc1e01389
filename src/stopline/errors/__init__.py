"""Errors: one catalog, one exception type, one redactor, and how they are shown."""

from stopline.errors.error import Failure, StepFailed, StoplineError, ToolError, Trail, near
from stopline.errors.location import Location, Site

__all__ = ["Failure", "Location", "Site", "StepFailed", "StoplineError", "ToolError", "Trail", "near"]
