"""Published click models. Reading cards and the live version loads no numerical library.

    index.json       the versions that exist, the live one, and whether it is pinned
    7/model.npz      never changed once the index names it, unless a cluster renumbers it
    7/card.json

Replacing the index is the only commit. A folder that it does not name is what a killed trainer
left, and is overwritten or pruned later.
"""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.structs import replace

from clickloom_featurestore.durable import decode_record, sync, write_record
from clickloom_featurestore.locks import exclusive
from clickloom_models.errors import ClickloomError

if TYPE_CHECKING:
    from clickloom_models.click.model import ClickModel

FORMAT = 1
_Record = TypeVar("_Record", "Card", "Index")


class DataRange(msgspec.Struct, frozen=True, kw_only=True):
    """The impressions that a model was fitted to."""

    first_us: int
    last_us: int
    rows: int
    clicks: int


class Card(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    version: int
    created: datetime
    data: DataRange
    metrics: dict[str, float | None]  # None where a measure was undefined.
    settings: dict[str, Any]


class Listing(msgspec.Struct, frozen=True):
    """What the registries of a cluster agree on."""

    ids: dict[int, str] = {}  # of each version's model
    newest: int = 0
    served: tuple[int, ...] = ()
    pinned: bool = False


class Index(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    versions: tuple[int, ...] = ()
    newest: int = 0  # Numbers are never reused, even after pruning.
    served: tuple[int, ...] = ()  # Those that went live and were not rolled back; the last is live.
    pinned: bool = False
    withdrawn: int = 0  # Versions up to this one were fitted to features that have since changed.
    agreed: Listing | None = None  # In a cluster: the listing that was last adopted.


class Registry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def stored_versions(self) -> list[int]:
        """Those that have a folder, whatever the index says."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def index(self) -> Index:
        """The index, or with none, one in which every stored version was live in turn."""
        path = self.folder / "index.json"
        if not path.exists():
            stored = tuple(self.stored_versions())
            if not path.exists():  # Else a first publish began meanwhile.
                return Index(versions=stored, newest=max(stored, default=0), served=stored)
        return _read(path, Index, "Delete it, and the newest model goes live.")

    def live_version(self) -> int | None:
        served = self.index().served
        return served[-1] if served else None

    def versions(self) -> list[int]:
        """Oldest first."""
        return list(self.index().versions)

    def pinned(self) -> bool:
        return self.index().pinned

    def fallbacks(self) -> list[int]:
        """The live version, then those that were live before it, the latest first."""
        return list(reversed(self.index().served))

    def card(self, version: int) -> Card:
        self._require(version, self.index())
        return _read(self.folder / str(version) / "card.json", Card, "Train a new model.")

    def model_file(self, version: int) -> Path:
        return self.folder / str(version) / "model.npz"

    def load(self, version: int) -> "ClickModel":
        from clickloom_models.click.model import ClickModel

        self._require(version, self.index())
        return ClickModel.load(self.model_file(version))

    def verify(self, version: int) -> None:
        """Check a model's file against its checksums, without loading it."""
        path = self.model_file(version)
        try:
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    archive.read(name)
        except Exception as error:  # zipfile and zlib each fail in several ways of their own
            raise ClickloomError(
                f"{path} is damaged or missing ({error}), so a reader that starts serves an "
                "earlier model, or none. Roll back, or train a new one."
            ) from error

    def publish(
        self,
        model: "ClickModel",
        *,
        data: DataRange,
        metrics: dict[str, float | None],
        settings: dict[str, Any],
    ) -> int:
        """Store a new version and return its number. It goes live unless another is pinned."""
        with self._locked() as index:
            version = index.newest + 1
            now = datetime.now(UTC)
            card = Card(version=version, created=now, data=data, metrics=metrics, settings=settings)
            folder = self.folder / str(version)
            folder.mkdir(exist_ok=True)
            model.save(folder / "model.npz")
            (folder / "card.json").write_bytes(msgspec.json.encode(card, enc_hook=_plain))
            for path in (folder / "model.npz", folder / "card.json", folder, self.folder):
                sync(path)
            served = index.served if index.pinned else (*index.served, version)
            versions = (*index.versions, version)
            self._commit(replace(index, versions=versions, newest=version, served=served))
        return version

    def rollback(self, version: int | None = None) -> int:
        """Make a version live, by default the one that was live before. A pin moves with it."""
        with self._locked() as index:
            if version is None:
                if len(index.served) < 2:
                    raise ClickloomError(
                        "No earlier model was live, so there is none to roll back to."
                        " `clickloom models list` shows the versions that can be named."
                    )
                version = index.served[-2]
            self._commit(self._serving(version, index))
        return version

    def pin(self, version: int | None = None) -> int:
        """Keep a version live, by default the live one, whatever is published after it."""
        with self._locked() as index:
            if version is None:
                if not index.served:
                    raise ClickloomError("There is no model to pin. Run `clickloom train` first.")
                version = index.served[-1]
            self._commit(replace(self._serving(version, index), pinned=True))
        return version

    def unpin(self) -> None:
        """Let the next published version go live."""
        with self._locked() as index:
            self._commit(replace(index, pinned=False))

    def withdraw(self) -> None:
        """The features have changed: no version so far is live, or can be again.

        A cluster's listing is forgotten, so that a copy of this state cannot later roll one back.
        """
        with self._locked() as index:
            self._commit(
                Index(versions=index.versions, newest=index.newest, withdrawn=index.newest)
            )

    def prune(self, keep: int) -> list[int]:
        """Remove all but the newest `keep` versions, the live one and its fallback."""
        with self._locked() as index:
            kept = {*index.versions[::-1][:keep], *index.served[-2:]}
            served = tuple(version for version in index.served if version in kept)
            self._commit(replace(index, versions=tuple(sorted(kept)), served=served))
            for version in set(self.stored_versions()) - kept:
                shutil.rmtree(self.folder / str(version))
            for draft in self.folder.glob(".*.draft"):
                draft.unlink()
        return sorted(set(index.versions) - kept)

    def _serving(self, version: int, index: Index) -> Index:
        self.load(version)  # A damaged model must not go live.
        if version <= index.withdrawn and version not in index.served:
            raise ClickloomError(
                f"Model {version} was fitted to the features from before `clickloom rebuild`, and "
                "would misread today's. Choose a later version, or run `clickloom train`."
            )
        earlier = index.served[: index.served.index(version)] if version in index.served else None
        return replace(index, served=(*(index.served if earlier is None else earlier), version))

    def _require(self, version: int, index: Index) -> None:
        if version not in index.versions:
            raise ClickloomError(
                f"There is no model version {version}. `clickloom models list` shows those kept."
            )

    def _commit(self, index: Index) -> None:
        write_record(self.folder / "index.json", index)

    @contextmanager
    def _locked(self) -> Iterator[Index]:
        """One writer at a time. The system frees the lock of one that dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with exclusive(self.folder / "lock"):
            if not (self.folder / "index.json").exists():
                self._commit(self.index())
            yield self.index()


def _plain(value: Any) -> Any:
    """Durations and sizes as their text, NumPy's numbers as Python's."""
    return str(value) if isinstance(value, str) else value.item()


def _read(path: Path, kind: type[_Record], remedy: str) -> _Record:
    try:
        return decode_record(path.read_bytes(), kind, FORMAT, path, remedy)
    except OSError as error:
        raise ClickloomError(f"{path} is damaged ({error}). {remedy}") from error
