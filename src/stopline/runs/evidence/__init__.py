"""Evidence: a run's folder and its rows in the error index. Both are views of the journal; neither can fail a run."""

from stopline.runs.evidence.filing import Evidence

__all__ = ["Evidence"]
