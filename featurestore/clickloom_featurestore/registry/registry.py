"""Published click models. Reading cards and the live version loads no numerical library.

    index.json       the versions that exist, the live one, and any pin or rollback
    7/model.npz      never changed once the index names it, unless a cluster renumbers it
    7/card.json

Replacing the index is the only commit. A folder that it does not name is what a killed trainer
left, and is overwritten or pruned later.
"""

import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from clickloom_featurestore.storage.atomic_files import decode_record, sync, write_record
from clickloom_featurestore.storage.damage import DamageError
from clickloom_featurestore.storage.locks import exclusive, shared
from clickloom_models.errors import ClickloomError

if TYPE_CHECKING:
    from clickloom_models.click.model import ClickModel

FORMAT = 1
_DROP = "Run `clickloom rebuild`, which drops this version."
_REWRITE = (
    "Run `clickloom rebuild`, which makes the newest model live. Then repeat any "
    "`clickloom models pin` or `rollback`."
)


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
    model_crc32: int | None = None  # of model.npz; cards of 0.2.0 have none
    withdrawn: bool = False  # as in the index, so that losing that cannot bring it back


class Listing(msgspec.Struct, frozen=True):
    """What the registries of a cluster agree on."""

    ids: dict[int, str] = {}  # of each version's model
    newest: int = 0
    served: tuple[int, ...] = ()
    pinned: bool = False
    rollback_us: int = 0


class Index(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    versions: tuple[int, ...] = ()
    newest: int = 0  # Numbers are never reused, even after pruning.
    served: tuple[int, ...] = ()  # Those that went live and were not rolled back; the last is live.
    pinned: bool = False
    rollback_us: int = 0  # After a rollback: the next live model must learn from later events.
    withdrawn: int = 0  # Versions up to this one were fitted to features that have since changed.
    agreed: Listing | None = None  # In a cluster: the listing that was last adopted.


class Registry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def stored_versions(self) -> list[int]:
        """Those that have a folder, whatever the index says."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def index(self) -> Index:
        path = self.folder / "index.json"
        # The index is written before the first version, so versions without one are damage.
        if not self.stored_versions() and not path.exists():
            return Index()
        return _read(path, Index, _REWRITE)

    def index_from_cards(self) -> Index:
        """In place of a damaged index: as if each version had gone live in turn."""
        stored, withdrawn = tuple(self.stored_versions()), 0
        for version in stored:
            with suppress(ClickloomError):
                withdrawn = version if self.stored_card(version).withdrawn else withdrawn
        served = tuple(version for version in stored if version > withdrawn)
        newest = max(stored, default=0)
        return Index(versions=stored, newest=newest, served=served, withdrawn=withdrawn)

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
        return self.stored_card(version)

    def model_file(self, version: int) -> Path:
        return self.folder / str(version) / "model.npz"

    def load(self, version: int) -> ClickModel:
        self._require(version, self.index())
        return self.load_stored(version)

    def load_stored(self, version: int) -> ClickModel:
        """Whatever the index says."""
        from clickloom_models.click.model import ClickModel

        self.verify(version)
        return ClickModel.load(self.model_file(version))

    def verify(self, version: int) -> None:
        """Check a model's file against its checksums, without loading it."""
        path, expected = self.model_file(version), None
        with suppress(ClickloomError):
            expected = self.stored_card(version).model_crc32
        try:
            if expected is None:
                with zipfile.ZipFile(path) as archive:
                    for name in archive.namelist():
                        archive.read(name)
            elif zlib.crc32(path.read_bytes()) != expected:
                raise ValueError("it does not match its checksum")
        except Exception as error:  # zipfile and zlib each fail in several ways of their own
            raise DamageError(path, _cause(error), _DROP) from error

    def damage(self) -> list[DamageError]:
        """One for each damaged or missing file."""
        lock = self.folder / "lock"  # or a version being pruned would look missing
        with shared(lock):
            return self._damage()

    def repair(self) -> None:
        """Drop damaged versions, and rewrite a damaged index, which loses any pin or rollback."""
        if not self.folder.exists():
            return
        with exclusive(self.folder / "lock"):
            if not (folders := {Path(each.path).parent for each in self._damage()}):
                return
            index = self.index_from_cards() if self.folder in folders else self.index()
            kept = tuple(each for each in index.versions if self.folder / str(each) not in folders)
            served = tuple(version for version in index.served if version in kept)
            pinned = index.pinned and served[-1:] == index.served[-1:]
            # With no agreed listing, a cluster's replica fetches the dropped versions again.
            self._commit(replace(index, versions=kept, served=served, pinned=pinned, agreed=None))
            self._remove_all_but(kept)

    def publish(
        self,
        model: ClickModel,
        *,
        data: DataRange,
        metrics: dict[str, float | None],
        settings: dict[str, Any],
        began_with: Index | None = None,
    ) -> int:
        """Store a new version and return its number.

        It goes live unless another is pinned, or was rolled back to since the index `began_with`.
        """
        with self._locked() as index:
            version = index.newest + 1
            path = self.model_file(version)
            path.parent.mkdir(exist_ok=True)
            model.save(path)
            sync(path)
            card = Card(
                version=version,
                created=datetime.now(UTC),
                data=data,
                metrics=msgspec.to_builtins(metrics, enc_hook=_plain),
                settings=msgspec.to_builtins(settings, enc_hook=_plain),
                model_crc32=zlib.crc32(path.read_bytes()),
            )
            write_record(self._card_file(version), card)
            sync(self.folder)
            if not index.pinned and index.rollback_us <= (began_with or index).rollback_us:
                index = replace(index, served=(*index.served, version), rollback_us=0)
            self._commit(replace(index, versions=(*index.versions, version), newest=version))
        return version

    def rollback(self, version: int | None = None, *, closed_us: int = 0) -> int:
        """Make a version live, by default the one that was live before. A pin moves with it.

        Training leaves it live until it has learned from events that no version has seen, and
        that are later than `closed_us`, the time up to which labels are closed now.
        """
        with self._locked() as index:
            if version is None:
                if len(index.served) < 2:
                    raise ClickloomError(
                        "No earlier model was live, so there is none to roll back to."
                        " `clickloom models list` shows the versions that can be named."
                    )
                version = index.served[-2]
            known_us = [closed_us, index.rollback_us + 1]
            for each in index.versions:
                with suppress(ClickloomError):
                    known_us.append(self.stored_card(each).data.last_us + 1)
            self._commit(replace(self._serving(version, index), rollback_us=max(known_us)))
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
        """End a pin or a rollback: the next better model goes live."""
        with self._locked() as index:
            self._commit(replace(index, pinned=False, rollback_us=0))

    def withdraw(self) -> None:
        """The features have changed: no version so far is live, or can be again.

        A cluster's listing is forgotten, so that a copy of this state cannot later roll one back.
        """
        with self._locked() as index:
            self._commit(
                Index(versions=index.versions, newest=index.newest, withdrawn=index.newest)
            )
            for version in index.versions:
                with suppress(ClickloomError):
                    card = replace(self.stored_card(version), withdrawn=True)
                    write_record(self._card_file(version), card)

    def prune(self, keep: int) -> list[int]:
        """Remove all but the newest `keep` versions, the live one and its fallback."""
        with self._locked() as index:
            kept = {*index.versions[::-1][:keep], *index.served[-2:]}
            served = tuple(version for version in index.served if version in kept)
            self._commit(replace(index, versions=tuple(sorted(kept)), served=served))
            self._remove_all_but(kept)
            for draft in self.folder.glob(".*.draft"):
                draft.unlink()
        return sorted(set(index.versions) - kept)

    def _remove_all_but(self, kept: Iterable[int]) -> None:
        for version in set(self.stored_versions()).difference(kept):
            shutil.rmtree(self.folder / str(version))

    def _card_file(self, version: int) -> Path:
        return self.folder / str(version) / "card.json"

    def stored_card(self, version: int) -> Card:
        return _read(self._card_file(version), Card, _DROP)

    def _damage(self) -> list[DamageError]:
        found, versions = [], self.stored_versions()
        try:
            versions = self.versions()
        except DamageError as error:
            found.append(error)
        for version, check in product(versions, (self.stored_card, self.verify)):
            try:
                check(version)
            except DamageError as error:
                found.append(error)
        return found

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


def _read[Record: ("Card", "Index")](path: Path, kind: type[Record], remedy: str) -> Record:
    try:
        return decode_record(path.read_bytes(), kind, FORMAT, path, remedy)
    except OSError as error:
        raise DamageError(path, _cause(error), remedy) from error


def _cause(error: BaseException) -> str:
    return "it is missing" if isinstance(error, FileNotFoundError) else str(error)
