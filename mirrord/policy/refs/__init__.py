"""Decides what happens to each ref: send, rescue, hold or leave."""
