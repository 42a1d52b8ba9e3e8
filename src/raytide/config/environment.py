"""A job's environment variables. No message here shows a value, or a line that may hold one."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from raytide.config.document import read_file
from raytide.errors import ConfigError, UsageError

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
FORM = "Write NAME=value, with only letters, digits and _ in the name."


def read_env_file(path: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """A `.env` file. A name alone takes its value from `inherited`."""
    try:
        text = io.StringIO(read_file(path).decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text.getvalue():
        raise ConfigError(f"{path}: not UTF-8 text. Save the file as UTF-8.")
    values = {}
    for binding in parse_stream(text):
        source = binding.original.string
        line = binding.original.line + source[: -len(source.lstrip())].count("\n")
        if binding.error or (binding.key and not NAME.fullmatch(binding.key)):
            raise ConfigError(f"{path}:{line}: this line cannot be read. {FORM} Close any quote.")
        if binding.key and binding.value is None and binding.key not in inherited:
            raise ConfigError(f"{path}:{line}: this name has no value, here or in your shell.")
        if binding.key:
            values[binding.key] = inherited[binding.key] if binding.value is None else binding.value
    return values


def read_assignments(assignments: list[str], inherited: Mapping[str, str]) -> dict[str, str]:
    values = {}
    for number, assignment in enumerate(assignments, 1):
        name, equals, value = assignment.partition("=")
        if not NAME.fullmatch(name):
            raise UsageError(f"--env number {number} cannot be read. {FORM}")
        if not equals and name not in inherited:
            raise UsageError(f"--env number {number} has no value, there or in your shell. {FORM}")
        values[name] = value if equals else inherited[name]
    return values
