"""Ray's own reading of a runtime environment, and its quirks."""

import difflib
from typing import Any

from raytide.errors import UsageError


def literal(value: str) -> str:
    """Ray expands `$NAME` in a variable's value, then drops each `${UNSET}`. This undoes both."""
    return value.replace("$", "$${RAYTIDE_NEVER_SET}")


def resolve(settings: dict[str, Any]) -> dict[str, Any]:
    """Check it, and read in the requirements and conda files that it names."""
    from ray.runtime_env import RuntimeEnv

    known = sorted(RuntimeEnv.known_fields)
    for key in settings:
        # Any other key may be a plugin's.
        if key not in known and (close := difflib.get_close_matches(key.lower(), known, 1, 0.8)):
            raise UsageError(f"`{key}` is no setting of a runtime env. Did you mean `{close[0]}`?")
    try:
        return dict(RuntimeEnv(**settings).to_dict())
    except (TypeError, ValueError, OSError, AttributeError) as error:
        raise UsageError(str(error)) from None
