"""The Feast repo in a project folder."""

import logging

from feast import FeatureStore

from clickloom_featurestore.feast_plugin.source import is_ours
from clickloom_featurestore.feast_plugin.store_config import StoreConfig
from clickloom_featurestore.feast_plugin.views import feast_objects
from clickloom_featurestore.project import Project

_FILES = {
    "feature_store.yaml": """\
project: clickloom
provider: local
entity_key_serialization_version: 3
registry: data/registry.db
# clickloom serves its own views. Yours go to each `inner`, which takes any Feast store's settings.
online_store:
  type: clickloom_featurestore.feast_plugin.online_store.ClickloomOnlineStore
  inner:
    type: sqlite
    path: data/online.db
offline_store:
  type: clickloom_featurestore.feast_plugin.offline_store.ClickloomOfflineStore
  inner:
    type: file
""",
    "features.py": '''\
"""The Feast definitions. Run `feast apply` after changing this file or the counter families."""

from pathlib import Path

from clickloom_featurestore.feast_plugin.views import definitions

# clickloom's entities, views and `click_features`, by name. They follow clickloom.toml.
clickloom = definitions(Path(__file__).parent)
globals().update(clickloom)

# Add your own below. An on-demand view can take `sources=[clickloom["query_ad_stats"]]`.
''',
}


def create_repo(project: Project) -> None:
    """Write the files that are absent, and apply clickloom's views. Others are left as they are."""
    for name, text in _FILES.items():
        if not (project.folder / name).exists():
            (project.folder / name).write_text(text)
    store = FeatureStore(str(project.folder))
    if not isinstance(store.config.online_store, StoreConfig):
        logging.getLogger(__name__).warning(
            "%s names another online store, so nothing was applied to its registry. "
            "docs/feast.md shows how to add clickloom to a Feast repo.",
            project.folder / "feature_store.yaml",
        )
        return
    objects = feast_objects(project.settings)
    store.apply(list(objects.values()))
    for view in store.list_feature_views():
        if is_ours(view) and view.name not in objects:
            store.delete_feature_view(view.name)
