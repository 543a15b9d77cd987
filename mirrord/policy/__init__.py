"""Decisions as pure functions: what to send, when to retry, where to connect."""
