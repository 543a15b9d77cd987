"""Changes mirrors, credentials and rules. Every change is committed through `edits.py`."""
