"""What the online and the offline store are told in feature_store.yaml."""

from pathlib import Path
from typing import Any

from feast import RepoConfig
from feast.repo_config import FeastConfigBaseModel

from clickloom_featurestore.project import Project


class StoreConfig(FeastConfigBaseModel):
    type: str
    folder: str = "."  # the clickloom project, from the Feast repo
    inner: dict[str, Any]  # the settings of the store that holds every other view

    def open_project(self, config: RepoConfig) -> Project:
        return Project.open(Path(config.repo_path or "", self.folder))


def with_inner(config: RepoConfig, kind: str) -> RepoConfig:
    """The repo's settings as the inner store must see them. `kind` is online or offline."""
    inner = config.model_copy()
    setattr(inner, f"{kind}_config", getattr(config, f"{kind}_store").inner)
    setattr(inner, f"_{kind}_store", None)
    return inner
