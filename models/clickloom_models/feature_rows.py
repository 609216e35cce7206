"""The rows that history and lookups produce, and the click model takes."""

from dataclasses import dataclass

from clickloom_models.jit import Array


@dataclass(frozen=True, slots=True)
class FeatureRows:
    """Impressions, real or proposed, with their features as of their own time."""

    names: tuple[str, ...]
    values: Array  # float32 [name, row]; NaN is missing
    fields: tuple[str, ...]
    hashes: Array  # uint64 [field, row]: the ids and attributes, hashed; 0 is missing
    times_us: Array  # int64 [row], Unix time
    positions: Array  # int32 [row], from 1

    def __len__(self) -> int:
        return len(self.times_us)

    def take(self, rows: Array | slice) -> FeatureRows:
        """The chosen rows, in contiguous arrays."""
        return FeatureRows(
            self.names,
            self.values[:, rows].copy(order="C"),
            self.fields,
            self.hashes[:, rows].copy(order="C"),
            self.times_us[rows].copy(),
            self.positions[rows].copy(),
        )
