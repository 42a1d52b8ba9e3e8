"""Prints on the drivers' consoles.

The numbers in Ray's pubsub messages move between releases, and a wrong one crashes every raylet.
So a log line goes only to a head of the very release that our messages come from.
"""

import contextlib
import json
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.core.generated import pubsub_pb2 as pubsub

from raytide.raylink.channel import Channel, NoSuchServiceError
from raytide.raylink.version import head_version

EVERY_JOB = b"\xff" * 4
SUMMARY = ":event_summary:"
OBSERVABILITY = "ObservabilityPubSubService"


def is_our_release(channel: Channel, head_id: str) -> bool:
    # Nightly builds all share one version.
    return head_version(channel, head_id) == ray.__version__ and "dev" not in ray.__version__


def print_lines(channel: Channel, head_id: str, ip: str, lines: Sequence[str]) -> None:
    if not is_our_release(channel, head_id):
        print_error(channel, head_id, "\n".join(f"Raytide: {line}" for line in lines))
        return
    batch = {"ip": ip, "pid": "autoscaler", "is_error": True, "lines": [*map(_line, lines)]}
    message = pubsub.PubMessage(channel_type=pubsub.RAY_LOG_CHANNEL, log_batch_message=batch)
    _call(channel, "InternalPubSubGcsService", "GcsPublish", head_id, pub_messages=[message])


def print_error(channel: Channel, head_id: str, text: str) -> None:
    """This is safe on every release."""
    error = {
        "job_id": EVERY_JOB,
        "type": "autoscaler",
        "error_message": text,
        "timestamp": time.time(),
    }
    _call(channel, "JobInfoGcsService", "ReportJobError", head_id, job_error=error)


def _line(text: str) -> str:
    """A driver with the v2 flag parses it as JSON. One without prints what the marks enclose."""
    fields = {"severity": "INFO", "message": text, "label": f"{SUMMARY}{text}{SUMMARY}"}
    return json.dumps(fields, ensure_ascii=False)


def _call(channel: Channel, older: str, method: str, head_id: str, **fields: Any) -> None:
    with contextlib.suppress(NoSuchServiceError):
        channel.call(OBSERVABILITY, method, head_id, **fields)
        return
    channel.call(older, method, head_id, **fields)
