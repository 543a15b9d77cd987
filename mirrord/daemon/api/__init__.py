"""Answers requests: on the Unix socket, and over the optional HTTP listener."""
