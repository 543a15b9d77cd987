"""Counts the calls that mirrord makes, for tests that run it in their own process."""


def counting(monkeypatch, owner, name):
    """Wraps a function, and returns a list that collects each call's positional arguments."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls
