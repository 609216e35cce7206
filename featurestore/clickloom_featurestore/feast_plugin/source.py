"""The data source that marks a Feast view as one that clickloom computes."""

from collections.abc import Callable
from typing import Any

from feast import RepoConfig, ValueType
from feast.data_source import DataSource
from feast.protos.feast.core.DataSource_pb2 import DataSource as DataSourceProto
from feast.type_map import pa_to_feast_value_type

TIMESTAMP = "event_timestamp"


class LogSource(DataSource):
    """The project's log. It holds no path, so that the registry can move with the folder."""

    def __init__(self) -> None:
        super().__init__(
            name="clickloom_log",
            timestamp_field=TIMESTAMP,
            description="The impressions and clicks that clickloom has counted",
        )

    @staticmethod
    def from_proto(data_source: DataSourceProto) -> LogSource:
        return LogSource()

    def _to_proto_impl(self) -> DataSourceProto:
        return DataSourceProto(
            name=self.name,
            type=self.source_type(),
            data_source_class_type=f"{__name__}.{type(self).__name__}",
            timestamp_field=self.timestamp_field,
            description=self.description,
        )

    def source_type(self) -> int:
        return DataSourceProto.CUSTOM_SOURCE

    def validate(self, config: RepoConfig) -> None:
        """An empty log is valid: a repo is applied before the first event."""

    @staticmethod
    def source_datatype_to_feast_value_type() -> Callable[[str], ValueType]:
        return pa_to_feast_value_type


def is_ours(view: Any) -> bool:
    return isinstance(getattr(view, "batch_source", None), LogSource)
