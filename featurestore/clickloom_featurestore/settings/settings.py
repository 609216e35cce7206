"""Every setting, with its default and purpose. Importing this is quick: no numerical library."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from clickloom_featurestore.settings.cluster import ClusterSettings
from clickloom_featurestore.settings.families import (
    ATTRIBUTES,
    DEFAULT_FAMILIES,
    Family,
    hashed_fields,
    text_fields,
)
from clickloom_featurestore.settings.input import InputSettings
from clickloom_featurestore.settings.retention import RetentionSettings
from clickloom_featurestore.settings.section import Section
from clickloom_featurestore.settings.train import TrainSettings
from clickloom_models.click.options import ModelOptions
from clickloom_models.embedding.options import EmbeddingOptions
from clickloom_models.units import Duration, Size

MAX_SLOTS = 32
_NAME = re.compile("[a-z][a-z0-9_]*")
_OTHER_COLUMNS = (
    "type",
    "timestamp",
    "position",
    "clicked",
    "ads",
    "kind",
    "time_us",
    "id",
    "pair",
    "seq",
)


class KafkaSettings(Section, frozen=True):
    bootstrap_servers: Annotated[str, Meta(description="The brokers, as host:port,...")] = ""
    group_id: Annotated[
        str, Meta(description="The group that offsets are reported to, for lag monitors")
    ] = "clickloom"
    impressions_topic: Annotated[
        str, Meta(description="Holds impressions, requests and ads", min_length=1)
    ] = "impressions"
    clicks_topic: Annotated[
        str, Meta(description="Holds clicks; may be the same topic", min_length=1)
    ] = "clicks"
    dead_letter_topic: Annotated[
        str, Meta(description="Gets a copy of each rejected message; empty for none")
    ] = ""
    client: Annotated[
        dict[str, Any], Meta(description="Passed to librdkafka as it is (SASL, TLS)")
    ] = field(default_factory=dict)
    schema_registry: Annotated[
        dict[str, Any], Meta(description="For Avro and Protobuf: url, and any credentials")
    ] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "@" in self.bootstrap_servers:  # librdkafka would log it
            raise ValueError("bootstrap_servers takes no credentials. Put them in kafka.client")

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        shown = ((name, getattr(self, name)) for name in self.__struct_fields__)
        return [(k, dict.fromkeys(v, "[hidden]") if isinstance(v, dict) else v) for k, v in shown]

    @property
    def topics(self) -> set[str]:
        return {self.impressions_topic, self.clicks_topic}


class JoinSettings(Section, frozen=True):
    window: Annotated[
        Duration, Meta(description="How long after its impression a click still labels it")
    ] = Duration("30m")
    skew: Annotated[
        Duration, Meta(description="How long before its impression a click may be stamped")
    ] = Duration("5m")
    lateness: Annotated[
        Duration, Meta(description="Disorder within a partition that a window waits out")
    ] = Duration("1m")
    memory: Annotated[
        Size, Meta(description="For recent ids, ads and users; the rest are read from disk")
    ] = Size("384MiB")

    def __post_init__(self) -> None:
        if self.window.us <= 0:
            raise ValueError('window must be a length of time, such as "30m"')
        if self.memory.bytes < 1 << 20:
            raise ValueError("memory must be at least 1MiB")

    @property
    def table_bytes(self) -> int:
        """The ids, the catalogue and the recent impressions each get this much."""
        return self.memory.bytes // 3


class CounterSettings(Section, frozen=True):
    half_life: Annotated[
        Duration, Meta(description='Impressions and clicks halve in this time; "none" for sums')
    ] = Duration("30d")
    positions: Annotated[
        tuple[int, ...],
        Meta(description="The first position of each slot", min_length=1, max_length=MAX_SLOTS),
    ] = (1, 2, 3, 4, 5, 6, 9, 16)
    prior_clicks: Annotated[
        float, Meta(description="k in COEC = (clicks + k) / (expected + k)", ge=0, le=1e9)
    ] = 1.0
    memory: Annotated[Size, Meta(description="Size of the shared table")] = Size("512MiB")
    shared_folder: Annotated[
        str,
        Meta(description="Where the shared tables go; empty for /dev/shm, else the temp folder"),
    ] = ""
    families: Annotated[
        dict[str, Family | tuple[str, ...]],
        Meta(description="More families, by name, with their fields; [] removes a default one"),
    ] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.positions[0] != 1 or any(a >= b for a, b in pairwise(self.positions)):
            raise ValueError("positions must start at 1 and rise")
        if self.positions[-1] >= 1 << 31:
            raise ValueError("positions must be below 2147483648")
        if self.memory.bytes < 1 << 18:
            raise ValueError("memory must be at least 256KiB")
        own = (family.half_life for family in self.families.values() if isinstance(family, Family))
        if any(life and 0 < life.us < 10_000_000 for life in (self.half_life, *own)):
            raise ValueError('half_life must be at least "10s", or "none"')


class Settings(Section, frozen=True):
    preset: Annotated[
        Literal["default", "paper"], Meta(description='"paper" for the papers\' own choices')
    ] = "default"
    attributes: Annotated[
        tuple[str, ...],
        Meta(description="Event fields that describe the user", max_length=MAX_SLOTS - 2),
    ] = ATTRIBUTES
    input: InputSettings = field(default_factory=InputSettings)
    kafka: KafkaSettings = field(default_factory=KafkaSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    join: JoinSettings = field(default_factory=JoinSettings)
    counters: CounterSettings = field(default_factory=CounterSettings)
    embedding: EmbeddingOptions = field(default_factory=EmbeddingOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    train: TrainSettings = field(default_factory=TrainSettings)
    retention: RetentionSettings = field(default_factory=RetentionSettings)

    def __post_init__(self) -> None:
        fields = hashed_fields(self.attributes)
        for name in (*self.attributes, *self.counters.families):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} must be lower-case letters, digits and underscores")
        for names in (fields, (*text_fields(self.attributes), *_OTHER_COLUMNS)):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"attributes has {repeated[0]!r}, which is a field already")
        for name, family in self.counters.families.items():
            for part in family.fields if isinstance(family, Family) else family:
                if part not in fields:
                    raise ValueError(
                        f"counters.families.{name} has the unknown field {part!r}. "
                        f"Add it to attributes, or choose from {', '.join(fields)}"
                    )

    @property
    def families(self) -> dict[str, Family]:
        """The families in use, each with its half-life. A default one needs its attributes."""
        fields, found = set(hashed_fields(self.attributes)), {}
        own = {name: (name,) for name in self.attributes if name not in ("age", "gender")}
        for name, given in (DEFAULT_FAMILIES | own | self.counters.families).items():
            family = given if isinstance(given, Family) else Family(fields=given)
            if family.fields and fields.issuperset(family.fields):
                found[name] = replace(family, half_life=family.half_life or self.counters.half_life)
        return found

    def fingerprint(self) -> dict[str, Any]:
        """The settings that stored state depends on, as JSON values."""
        return {
            "attributes": list(self.attributes),
            "counters.half_life": self.counters.half_life.us,
            "counters.positions": list(self.counters.positions),
            "counters.families": {
                name: [*family.fields, (family.half_life or Duration("none")).us]
                for name, family in self.families.items()
            },
            **{f"embedding.{name}": value for name, value in self.embedding.fingerprint().items()},
        }


def differing(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The keys of a stored fingerprint that now have other values."""
    return [key for key, value in stored.items() if current.get(key) != value]
