"""A host's copy of the model registry, which changes locally and is merged with the shared one.

A model is known across copies by an id, since two copies can give one number to different models.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from clickloom_featurestore.registry.registry import Card, Index, Listing, Registry
from clickloom_featurestore.storage.atomic_files import replacing, write_record
from clickloom_models.errors import ClickloomError

_log = logging.getLogger(__name__)


class _Package(msgspec.Struct):
    card: bytes
    model: bytes


def merge(base: Listing, ours: Listing, theirs: Listing) -> Listing:
    """A three-way merge: `theirs`, with the changes from `base` to `ours`. It is idempotent."""
    ids, newest = dict(theirs.ids), theirs.newest
    numbers = {model: version for version, model in ids.items()}
    for version, model in sorted(ours.ids.items()):
        if model not in numbers and version not in base.ids:
            numbers[model] = newest = max(newest + 1, version)
            ids[newest] = model
    pinned = theirs.pinned if ours.pinned == base.pinned else ours.pinned
    changed_us = {ours.rollback_us, theirs.rollback_us} - {base.rollback_us}
    rollback_us = max(changed_us, default=base.rollback_us)
    numbered = {version: numbers.get(model, version) for version, model in ours.ids.items()}
    was_rolled_back = [each for each in ours.served if each in base.ids] != [
        each for each in base.served if each in ours.ids
    ]
    was_pinned = ours.pinned and (not base.pinned or ours.served[-1:] != base.served[-1:])
    if was_rolled_back or was_pinned:
        served = tuple(numbered[each] for each in ours.served)
        ids |= {numbered[each]: ours.ids[each] for each in ours.served[-1:]}  # if pruned there
    else:
        added = (numbered[each] for each in ours.served if numbered[each] > theirs.newest)
        is_held = pinned or theirs.rollback_us > base.rollback_us  # their pin or rollback stands
        served = (*theirs.served, *(() if is_held else added))
    pruned = base.ids.keys() - ours.ids.keys() - set(served[-2:])
    ids = {version: ids[version] for version in sorted(ids.keys() - pruned)}
    return Listing(ids, newest, tuple(each for each in served if each in ids), pinned, rollback_us)


class RegistryReplica(Registry):
    """`shared` is the shared listing, or None where there is none yet."""

    def differs(self, shared: Listing | None) -> bool:
        index = self.index()
        return not index.agreed == self._listing(index) == (shared or Listing())

    def has_changes(self, shared: Listing | None) -> bool:
        return self._merged(self.index(), shared) != (shared or Listing())

    def sync(
        self,
        shared: Listing | None,
        packages: Mapping[str, bytes],
        send: Callable[[Listing, dict[str, bytes]], bool],
    ) -> bool:
        """Send the merged listing and its new models if there are changes, and then adopt it.

        `packages` has models of `shared` by id. False if sending failed, or if one is lacking.
        """
        with self._locked() as index:
            if shared is None and index.agreed != Listing():
                self._commit(index := replace(index, agreed=Listing()))
            merged, ours = self._merged(index, shared), self._listing(index)
            here = {model: version for version, model in ours.ids.items()}
            moving = {
                model: self._package(here[model]) if model in here else packages.get(model, b"")
                for version, model in merged.ids.items()
                if here.get(model) != version
            }
            if not all(moving.values()):
                return False
            if merged != (known := shared or Listing()):
                new = set(merged.ids.values()) - set(known.ids.values())
                if not send(merged, {model: self._package(here[model]) for model in new}):
                    return False
            for version, model in merged.ids.items():
                if model in moving:
                    self._store(version, moving[model])
                if here.get(model, version) != version:
                    _log.warning("Model %d of this host is the cluster's %d.", here[model], version)
            self._adopt(merged, index.withdrawn)
        return True

    def _merged(self, index: Index, shared: Listing | None) -> Listing:
        ours = self._listing(index)
        if shared is None:
            return merge(Listing(), ours, Listing())
        # A copy that has never synced adds nothing: its models are older than the cluster's.
        return merge(index.agreed or ours, ours, shared)

    def _listing(self, index: Index) -> Listing:
        agreed, ids = index.agreed or Listing(), {}
        for version in index.versions:
            with suppress(ClickloomError):  # a damaged model must not spread
                ids[version] = agreed.ids.get(version) or self._id(version)
        served = tuple(version for version in index.served if version in ids)
        return Listing(ids, index.newest, served, index.pinned, index.rollback_us)

    def _id(self, version: int) -> str:
        self.load(version)
        card = msgspec.json.encode(replace(self.card(version), version=0))
        return hashlib.sha256(card).hexdigest()[:32]

    def _package(self, version: int) -> bytes:
        model = self.model_file(version).read_bytes()
        return msgspec.msgpack.encode(_Package(msgspec.json.encode(self.card(version)), model))

    def _store(self, version: int, packed: bytes) -> None:
        package, folder = msgspec.msgpack.decode(packed, type=_Package), self.folder / str(version)
        card = replace(msgspec.json.decode(package.card, type=Card), version=version)
        folder.mkdir(exist_ok=True)
        with replacing(folder / "model.npz") as draft:
            draft.write_bytes(package.model)
        write_record(folder / "card.json", card)

    def _adopt(self, listing: Listing, withdrawn: int) -> None:
        self._commit(
            Index(
                versions=tuple(listing.ids),
                newest=listing.newest,
                served=listing.served,
                pinned=listing.pinned,
                rollback_us=listing.rollback_us,
                withdrawn=withdrawn,
                agreed=listing,
            )
        )
        for version in self.stored_versions() - listing.ids.keys():
            _log.info("Removing model %d, which the cluster does not hold.", version)
            shutil.rmtree(self.folder / str(version))
