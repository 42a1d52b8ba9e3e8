"""What the user's machine and the head's service tell each other."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Self

from raytide.bootstrap.node import Node
from raytide.bootstrap.shell import Shell
from raytide.local.home import uid_for
from raytide.model.provider import Machine
from raytide.model.tuning import Tuning

if TYPE_CHECKING:
    from raytide.model.cloud import Cloud
    from raytide.model.config import ClusterConfig

CONFIG, HEAD, KEY = "cluster.yaml", "head.json", "ssh-key"


@dataclass(frozen=True, slots=True)
class Head:
    cluster: str
    machine: Machine
    port: int
    has_token: bool

    @classmethod
    def parse(cls, content: bytes) -> Self:
        fields = json.loads(content)
        return cls(**fields | {"machine": Machine(**fields["machine"])})

    def text(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True, slots=True)
class Beat:
    """The service's state, twice a second."""

    pid: int | None = None  # of the controller
    supervised: bool = False
    leftovers: list[str] | None = None  # once every worker has been ended
    stop_reason: str = ""
    last_words: str = ""  # of a controller that is not running


def head_node(
    shell: Shell, config: "ClusterConfig", cloud: "Cloud", machine: Machine, token: str
) -> Node:
    from raytide.providers.bootstrapped import pinned

    assert config.remote
    return Node(
        shell=shell,
        uid=uid_for(config.name),
        id=machine.id,
        name=machine.name or machine.id,
        node_type=config.head,
        recipe=config.remote.head,
        resources=pinned(cloud, config.head, config.remote.head),
        head_ip=machine.address,
        timeout_s=config.provider_settings.get("start_timeout_s") or Tuning().start_timeout_s,
        is_head=True,
        token=token,
    )
