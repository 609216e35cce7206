"""The `models` commands, over the registry."""

from typing import TYPE_CHECKING

import click
import msgspec

from clickloom_models.errors import ClickloomError
from clickloom_workers.cli.context import open_project
from clickloom_workers.cli.options import JSON
from clickloom_workers.cli.output import note, print_json, print_table, say

if TYPE_CHECKING:
    from clickloom_featurestore.registry.registry import Registry

_VERSION = click.argument("version", type=int, required=False)
_NO_MODEL = "There is no model yet: run `clickloom train`."
_MEASURES = ("auc", "normalized_entropy", "calibration")


@click.group()
def models() -> None:
    """List, inspect, roll back and pin click models."""


def _registry() -> Registry:
    from clickloom_featurestore.registry.registry import Registry

    return Registry(open_project().models)


def _show_live(registry: Registry, as_json: bool) -> None:
    live, pinned = registry.live_version(), registry.pinned()
    if as_json:
        print_json({"version": live, "pinned": pinned})
    elif live is None:
        say(_NO_MODEL)
    elif pinned:
        say(f"Model {live} is live, and pinned until `clickloom models unpin`.")
    elif registry.index().rollback_us:
        say(
            f"Model {live} is live, until a better one has learned from events after the rollback. "
            "`clickloom models pin` holds it for longer."
        )
    else:
        say(f"Model {live} is live, until training publishes a better one.")


@models.command("list")
@JSON
def list_(as_json: bool) -> None:
    """Show the versions that are kept, with their held-out quality."""
    from clickloom_workers.runtime.display import moment

    registry, cards = _registry(), []
    for version in registry.versions():
        try:
            cards.append(registry.card(version))
        except ClickloomError as error:
            note(str(error))
    live = registry.live_version()
    if as_json:
        print_json({"live": live, "pinned": registry.pinned(), "models": cards})
        return
    rows = [
        (
            card.version,
            "live" if card.version == live else "",
            moment(card.created.timestamp() * 1e6),
            card.data.rows,
            *map(card.metrics.get, _MEASURES),
        )
        for card in cards
    ]
    if rows:
        print_table(rows, ("version", "", "published", "rows", "AUC", "entropy", "calibration"))
    _show_live(registry, as_json)


@models.command()
@_VERSION
@JSON
def show(version: int | None, as_json: bool) -> None:
    """Show a version's data, quality and settings.

    By default it is the live one.
    """
    from clickloom_workers.runtime.display import moment

    registry = _registry()
    live = registry.live_version()
    if (version := live if version is None else version) is None:
        raise ClickloomError(_NO_MODEL)
    card = registry.card(version)
    if as_json:
        print_json(msgspec.structs.asdict(card) | {"live": version == live})
        return
    facts = {
        "version": version,
        "live": version == live,
        "published": moment(card.created.timestamp() * 1e6),
        "fitted to": f"{card.data.rows:,} impressions with {card.data.clicks:,} clicks",
        "from": moment(card.data.first_us),
        "until": moment(card.data.last_us),
    }
    measures = {name.replace("_", " "): value for name, value in card.metrics.items()}
    settings = {
        f"{table}.{name}": msgspec.json.encode(value).decode()
        for table, values in card.settings.items()
        for name, value in values.items()
    }
    print_table((facts | measures | settings).items())


@models.command()
@_VERSION
@JSON
def rollback(version: int | None, as_json: bool) -> None:
    """Make a version live; by default the one before.

    Training replaces it only with a model that has learned from later events.
    """
    from clickloom_featurestore.labels import read_labels

    registry = _registry()
    registry.rollback(version, closed_us=read_labels(open_project()).closed_us)
    _show_live(registry, as_json)


@models.command()
@_VERSION
@JSON
def pin(version: int | None, as_json: bool) -> None:
    """Hold a version live; by default the live one.

    It stays so whatever is published.
    """
    registry = _registry()
    registry.pin(version)
    _show_live(registry, as_json)


@models.command()
@JSON
def unpin(as_json: bool) -> None:
    """End a pin or a rollback, so that the next better model goes live."""
    registry = _registry()
    registry.unpin()
    _show_live(registry, as_json)
