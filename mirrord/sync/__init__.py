"""Carries out one attempt on one mirror. Start reading at `attempt.py`."""
