"""Tests that start no daemon and no server."""
