"""A Feast retrieval job that computes an Arrow table when it is first asked for."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from feast.infra.offline_stores.file_source import SavedDatasetFileStorage
from feast.infra.offline_stores.offline_store import RetrievalJob, RetrievalMetadata

from clickloom_models.errors import ClickloomError

_EXACT_IN_FLOAT = 1 << 53


def joined(entities: pd.DataFrame, features: dict[str, pa.Array]) -> pa.Table:
    """The entity rows and their features, as a table that `to_pandas` does not round.

    That turns integers with nulls into floats, unless the table's metadata names a nullable type.
    """
    given = pa.Table.from_pandas(entities, preserve_index=False)
    table = pa.table(dict(zip(given.column_names, given.columns, strict=True)) | features)
    columns = zip(given.column_names, entities.dtypes, strict=True)
    types = {name: kind for name, kind in columns if name not in features}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and 0 < column.null_count < len(column):
            least, most = pc.min_max(column).as_py().values()
            if max(-least, most) > _EXACT_IN_FLOAT:
                types[name] = "UInt64" if column.type == pa.uint64() else "Int64"
    empty = pd.DataFrame({name: pd.Series(dtype=kind) for name, kind in types.items()})
    return table.replace_schema_metadata(pa.Schema.from_pandas(empty, False).metadata)


class TableJob(RetrievalJob):
    """Feast applies the on-demand views to the table."""

    def __init__(
        self,
        compute: Callable[[], pa.Table],
        repo_path: Path | None,
        full_feature_names: bool = False,
        on_demand: Sequence[Any] = (),
        metadata: RetrievalMetadata | None = None,
    ) -> None:
        self._compute, self._full_feature_names = cache(compute), full_feature_names
        self._on_demand, self._metadata = list(on_demand), metadata
        self.repo_path = str(repo_path or ".")

    @property
    def full_feature_names(self) -> bool:
        return self._full_feature_names

    @property
    def on_demand_feature_views(self) -> list[Any]:
        return self._on_demand

    @property
    def metadata(self) -> RetrievalMetadata | None:
        return self._metadata

    def _to_arrow_internal(self, timeout: int | None = None) -> pa.Table:
        return self._compute()

    def _to_df_internal(self, timeout: int | None = None) -> pd.DataFrame:
        return self._compute().to_pandas()

    def persist(self, storage: Any, allow_overwrite: bool = False, timeout: Any = None) -> None:
        from feast.infra.offline_stores.dask import DaskRetrievalJob  # slow to import

        if not isinstance(storage, SavedDatasetFileStorage):
            raise ClickloomError(
                "A data set with clickloom's features is saved as Parquet. "
                "Use SavedDatasetFileStorage, or load `to_arrow()` into your warehouse."
            )
        DaskRetrievalJob.persist(self, storage, allow_overwrite, timeout)
