"""Sends one round of a plan: `refs.py` calls `chunks.py`, which calls `request.py`.

`tracker.py` follows what was sent, and `temporary_refs.py` cleans up after `chunks.py`.
"""
