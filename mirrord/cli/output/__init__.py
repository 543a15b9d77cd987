"""Turns the daemon's answers into text for people."""
