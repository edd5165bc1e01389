"""Agents: a model, its tools, and the one loop between them."""

from stopline.agents.agent import Agent

__all__ = ["Agent"]
