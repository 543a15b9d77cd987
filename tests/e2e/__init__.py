"""Tests of the real daemon, with real git and real servers on loopback."""
