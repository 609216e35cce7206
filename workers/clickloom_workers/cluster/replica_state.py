"""What a replica commits of its place in a cluster."""

from typing import Any

import msgspec

from clickloom_featurestore.log.manifest import Manifest
from clickloom_models.errors import ClickloomError

_SOURCE = "cluster"


class ReplicaState(msgspec.Struct, frozen=True):
    name: str  # the cluster's
    topic_id: str = msgspec.field(name="id")
    offset: int  # the next to read in the events topic
    lost: dict[str, int] = {}  # input messages that never came, by topic and partition


def replica_state(manifest: Manifest) -> ReplicaState | None:
    """None for a state that stands alone."""
    return msgspec.convert(manifest.sources.get(_SOURCE), ReplicaState | None)


def as_progress(state: ReplicaState | None) -> dict[str, Any]:
    """For `Batch.progress`. None leaves the cluster."""
    return {_SOURCE: msgspec.to_builtins(state)}


def require_standalone(manifest: Manifest) -> None:
    """Events that reached one replica alone would set it apart from the others."""
    if state := replica_state(manifest):
        raise ClickloomError(
            f"This state is a replica of cluster {state.name}. Produce the events to Kafka "
            "and run `clickloom worker --cluster`, or part for good with `worker --leave-cluster`."
        )
