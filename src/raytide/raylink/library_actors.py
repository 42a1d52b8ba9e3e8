"""The detached actors that Ray Data and Ray Train leave on the head for as long as it lives.

They only keep statistics and merge requests, yet Ray calls their node busy from then on.
"""

from dataclasses import replace

from ray.core.generated import gcs_pb2

from raytide.model.ray import NodeStatus, RayState
from raytide.raylink.channel import Channel

MODULES = ("ray.data._internal.", "ray.train._internal.state.", "ray.train.v2._internal.state.")
MOST = 50  # far more than the libraries leave, and it keeps the reply small


def are_the_only_actors(channel: Channel, head_id: str) -> bool:
    alive = {"state": gcs_pb2.ActorTableData.ALIVE}
    reply = channel.call(
        "ActorInfoGcsService", "GetAllActorInfo", head_id, filters=alive, limit=MOST
    )
    return 0 < len(reply.actor_table_data) < MOST and all(
        actor.is_detached
        and actor.function_descriptor.python_function_descriptor.module_name.startswith(MODULES)
        for actor in reply.actor_table_data
    )


def with_idle_head(state: RayState) -> RayState:
    """For a cluster with no driver and no other actor, and so nobody who could run a task."""
    nodes = (
        replace(node, status=NodeStatus.IDLE)
        if node.is_head and node.status is NodeStatus.BUSY and not node.groups
        else node
        for node in state.nodes
    )
    return replace(state, nodes=tuple(nodes))
