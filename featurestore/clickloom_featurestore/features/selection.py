"""The work that some views need, so that a request for a few of them does no more."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from clickloom_featurestore.counters.layout import CounterLayout
from clickloom_featurestore.features.views import (
    TEXT_FIELDS,
    Compute,
    View,
    declared_views,
    feature_views,
)
from clickloom_featurestore.settings.families import AD_FIELDS
from clickloom_featurestore.settings.settings import Settings

if TYPE_CHECKING:
    from clickloom_models.click.model import ClickModel

KEYS = ("user_id", "query", "ad_id")


def key_of(field: str) -> str:
    """The key that a field is resolved from."""
    return field if field in KEYS else "ad_id" if field in AD_FIELDS else "user_id"


def with_inputs(declared: dict[str, View], names: Collection[str]) -> list[View]:
    """The named views and all that they are computed from, in the order of their declaration."""
    needed = set(names)
    for view in reversed(declared.values()):
        if view.name in needed:
            needed.update(view.needs)
    return [view for view in declared.values() if view.name in needed]


class Selection(NamedTuple):
    layout: CounterLayout
    names: tuple[str, ...]  # the counters' features, then those of each computed view
    computed: dict[str, tuple[Compute, slice]]  # by view, with its place among `names`
    fields: frozenset[str]  # the hashed fields that are read
    texts: frozenset[str]  # the fields whose words are read

    @classmethod
    def of(
        cls,
        settings: Settings,
        views: Collection[str] | None = None,
        model: ClickModel | None = None,
    ) -> Selection:
        """By default, the views that the model is trained on. See `declared_views` for `model`."""
        wanted = feature_views(settings) if views is None else views
        needed = {view.name: view for view in with_inputs(declared_views(settings, model), wanted)}
        layout = CounterLayout.of(
            settings, {f for f in settings.families if f"{f}_stats" in needed}
        )
        names, computed, fields, texts = layout.names, {}, set[str](), set[str]()
        for view in needed.values():
            fields.update(view.fields)
            if view.compute:
                place = slice(len(names), len(names) + len(view.features))
                computed[view.name], names = (view.compute, place), names + view.features
                texts.update(set(view.fields).intersection(TEXT_FIELDS))
        return cls(layout, names, computed, frozenset(fields), frozenset(texts))
