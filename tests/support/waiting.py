import time


def wait_for(condition, explain=lambda: "", timeout=30):
    """Polls the condition and returns its first true value. The timeout only ends a hang."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain. {explain()}"
        time.sleep(0.01)
    return value
