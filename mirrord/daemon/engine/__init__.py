"""Notices changed sources, queues their mirrors, and runs attempts within the limits."""
