"""Diagnosis: from a failure to its cause, its owner and its fix. Nothing here calls a model or a tool."""
