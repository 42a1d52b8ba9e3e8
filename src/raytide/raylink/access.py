"""What it takes to reach a head."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raytide.errors import UsageError

TLS_SETTINGS = ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY")


@dataclass(frozen=True, slots=True)
class Access:
    address: str
    token: str = field(default="", repr=False)
    tls: Mapping[str, str] = field(default_factory=dict)  # Ray's variables, if it is on

    @property
    def authorization(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}


def tls_from(environment: Mapping[str, str]) -> dict[str, str]:
    if environment.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return {}
    if missing := [name for name in TLS_SETTINGS if not environment.get(name)]:
        raise UsageError(f"RAY_USE_TLS is on, but {missing[0]} is not set. Point it at a PEM file.")
    return {name: environment[name] for name in TLS_SETTINGS}
