"""The orders of `raytide drain`, which wait in the head's key-value store, one key for a node."""

from collections.abc import Iterable

from raytide.model.ray import NodeStatus, RayNode
from raytide.raylink.channel import Channel

PREFIX = "raytide_drain/"


def place(channel: Channel, head_id: str, node_id: str) -> None:
    channel.put(head_id, PREFIX + node_id, "1")


def command(address: str, node_id: str) -> list[str]:
    """Does the same as `place` where only Ray is installed, such as in a head's pod."""
    script = (
        "import sys; from ray._raylet import GcsClient; "
        "GcsClient(sys.argv[1]).internal_kv_put(sys.argv[2].encode(), b'1', True)"
    )
    return ["python", "-c", script, address, PREFIX + node_id]


def read(channel: Channel, head_id: str, nodes: Iterable[RayNode], tidy: bool) -> frozenset[str]:
    """The live workers that have an order. With `tidy`, the orders of dead ones are removed."""
    # Asking for keys by their prefix would make the head scan everything that it stores.
    workers = {(PREFIX + node.id).encode(): node for node in nodes if not node.is_head}
    if not workers:
        return frozenset()
    reply = channel.call("InternalKVGcsService", "InternalKVMultiGet", head_id, keys=list(workers))
    ordered = [workers[entry.key] for entry in reply.results]
    for node in ordered:
        if tidy and node.status is NodeStatus.DEAD:
            channel.delete(head_id, PREFIX + node.id)
    return frozenset(node.id for node in ordered if node.status is not NodeStatus.DEAD)
