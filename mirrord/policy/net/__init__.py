"""Parses URLs, and decides where the daemon may connect."""
