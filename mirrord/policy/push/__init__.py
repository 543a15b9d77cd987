"""Decides how large and how frequent pushes may be, and what a rejection means."""
