"""Asks a head which release of Ray it runs."""

import json

from raytide.raylink.channel import Channel


def head_version(channel: Channel, head_id: str) -> str:
    """Empty if it does not say. Any driver can write the key, so nonsense is no error."""
    try:
        metadata = json.loads(channel.get(head_id, "CLUSTER_METADATA", "cluster"))
        return str(metadata["ray_version"])[:40]
    except (ValueError, KeyError, TypeError):
        return ""
