"""Reads the git config that decides which refs a source hides."""
