"""What a RayCluster of either kind comes to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from raytide.kube.names import Json
from raytide.model.config import ClusterConfig
from raytide.model.releases import lack_of_token


@dataclass(frozen=True, slots=True)
class ClusterSpec:
    """Each node type's `node_config` is its whole pod template."""

    config: ClusterConfig
    service: Json
    ports: tuple[int, int]  # of the GCS and of the dashboard
    generated_secret: str  # none if auth is off, or the user has a Secret of their own
    # What it was made from, with any bad group as it last was when it was good.
    source: Json
    fixed: Callable[[], ClusterConfig] | None = None  # the same, at the sizes that `replicas` gives
    autoscaling: bool = True
    suspend: bool = False
    replaces_head: bool = True  # when the head's own part is edited
    bad_groups: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # the fields that are not honoured, each in a sentence

    @property
    def requires_token(self) -> bool:
        """Whether the spec asks for a token in so many words, and not only by default."""
        return (self.source.get("authOptions") or {}).get("mode") == "token"

    @property
    def token_refusal(self) -> str:
        """Why it must not start, by its own account. One that already runs has to stay valid."""
        lack = lack_of_token(str(self.source.get("rayVersion")))
        if not (self.requires_token and lack):
            return ""
        return f"authOptions.mode asks for a token, but by rayVersion it cannot have one: {lack}"
