"""Tools: functions that a model or a workflow can call, and who may say that they run."""
