"""Reads a source's objects: ancestry, packs and Git LFS files."""
