"""Where the scoring service listens, whom it answers, and how much it takes."""

from dataclasses import dataclass, field
from ipaddress import ip_address

from clickloom_models.errors import ClickloomError

TOKEN_VARIABLE = "CLICKLOOM_SERVE_TOKEN"


def is_loopback(host: str) -> bool:
    """No name is looked up: what it resolves to could change."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    token: str = field(default="", repr=False)
    max_ads: int = 1000
    max_body_bytes: int = 1 << 20
    workers: int = 1

    def __post_init__(self) -> None:
        if not self.token and not is_loopback(self.host):
            raise ClickloomError(
                f"Serving on {self.host!r} would let other machines read users' features. "
                f"Give a bearer token in {TOKEN_VARIABLE} or --token-file."
            )
