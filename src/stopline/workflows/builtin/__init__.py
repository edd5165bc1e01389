"""Workflows that come with Stopline, and run by their bare names."""
