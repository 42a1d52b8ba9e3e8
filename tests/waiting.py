import time


def wait_for(condition, timeout_s=120, explain=lambda: "", pause_s=0.05):
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s\n{explain()}"
        time.sleep(pause_s)
    return result
