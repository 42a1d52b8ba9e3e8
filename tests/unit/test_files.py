import pytest

from raytide.files import last_words

TRACEBACK = "Traceback (most recent call last):\n  File 'x'\nValueError: no room\n"
LOGGED = "10:00\tERROR services.py:1 -- No dashboard \n10:01\tERROR services.py:2 -- See logs\n"


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (
            TRACEBACK + "I0000 00:00 chttp2_transport.cc Cancelling all calls\n",
            "ValueError: no room",
        ),
        ("OSError: first\n" + TRACEBACK, "ValueError: no room"),
        (LOGGED + "Exception: \nThe last 20 lines:\nINFO loading\n", "No dashboard"),
        (LOGGED + TRACEBACK, "ValueError: no room"),
        (LOGGED + "RuntimeError: cannot set up:\ndetails\n", "RuntimeError: cannot set up:"),
        ("starting\n\x1b[31msh: ray: not found\x1b[0m\n\n", "sh: ray: not found"),
        ("", ""),
    ],
)
def test_a_dead_process_is_explained_by_its_exception_or_else_its_last_line(
    tmp_path, output, words
):
    (tmp_path / "out").write_text(output)
    assert last_words(tmp_path / "out") == words
