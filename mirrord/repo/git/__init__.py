"""Runs the git program on a source, with no secret and no network."""
