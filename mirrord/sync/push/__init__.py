"""Sends one round of a plan: `refs.py` calls `chunks.py`, which calls `request.py`."""
