"""Reads a source's refs from their files, in either of git's two formats."""
