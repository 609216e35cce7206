"""The [cluster] table, for `worker --cluster`."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from clickloom_featurestore.settings.section import Section
from clickloom_models.units import Duration


class ClusterSettings(Section, frozen=True):
    name: Annotated[
        str,
        Meta(
            description="Starts the names of internal topics and groups; empty for kafka.group_id",
            pattern=r"^[\w.-]{0,200}$",
        ),
    ] = ""
    replication: Annotated[
        int, Meta(description="Copies of each internal topic; 0 for up to three", ge=0, le=100)
    ] = 0
    retention: Annotated[
        Duration, Meta(description="How long a replica, or a backup, can be out of date")
    ] = Duration("7d")
    timeout: Annotated[
        Duration, Meta(description="A worker that is silent for this long loses its work to others")
    ] = Duration("10s")
    backup: Annotated[
        str, Meta(description="A folder or URL; a replica with no state restores it first")
    ] = ""

    def __post_init__(self) -> None:
        if not 1_000_000 <= self.timeout.us <= 300_000_000:
            raise ValueError('timeout must be from "1s" to "5m"')

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        hidden = {"backup": "[hidden]"} if "://" in self.backup else {}  # a URL may hold a login
        return list((asdict(self) | hidden).items())
