import time


def wait_for(condition, explain=lambda: "", timeout=30):
    """Returns the condition's first true value. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain. {explain()}"
        time.sleep(0.01)
    return value
