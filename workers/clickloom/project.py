"""A project, with one method for each job."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from clickloom.progress import progress
from clickloom.results import Evaluation, Report
from clickloom_models.errors import ClickloomError

if TYPE_CHECKING:
    import polars as pl

    from clickloom_featurestore.project import Project as ProjectFolder
    from clickloom_featurestore.settings.settings import Settings
    from clickloom_workers.jobs.ingest import Ingested
    from clickloom_workers.jobs.lookup import Lookup
    from clickloom_workers.maintenance.rebuild import Rebuilt
    from clickloom_workers.reading.check import Check
    from clickloom_workers.serving.in_process import InProcessScorer
    from clickloom_workers.serving.messages import Scores
    from clickloom_workers.training.result import TrainResult


class ArrowStream(Protocol):
    """A pandas or Polars frame, an Arrow table, or anything else that exports an Arrow stream."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type Frame = ArrowStream | pl.LazyFrame
type Source = Frame | str | PathLike[str]
type Sources = Source | Sequence[Source] | Mapping[str, Frame]


def init(folder: str | PathLike[str] = ".", settings: Mapping[str, Any] | None = None) -> Project:
    """Make a project and its Feast repo in `folder`. One that exists keeps its data.

    `settings` are written to its clickloom.toml, as by `Project.configure`.
    """
    from clickloom_workers.jobs.init import init_project

    return Project(init_project(Path(folder).expanduser(), settings).folder)


def open(folder: str | PathLike[str] = ".") -> Project:
    """Open a project that `init` or the command line has made."""
    return Project(folder)


class Project:
    """A folder with settings, an event log, features and models. Get one from `init` or `open`.

    A problem that you can fix is raised as `ClickloomError`, and the message says how.
    """

    def __init__(self, folder: str | PathLike[str] = ".") -> None:
        self.folder = Path(folder).expanduser().resolve()
        self._config: bytes | None = None
        self._scorer: InProcessScorer | None = None
        self._current()

    def __repr__(self) -> str:
        return f"clickloom.Project({str(self.folder)!r})"

    @property
    def settings(self) -> Settings:
        """The settings in force, as in `project.settings.join.window`."""
        return self._current().settings

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Write these settings to clickloom.toml, and update the Feast repo.

        Give dotted keys, `{"join.window": "1h"}`, or tables, `{"join": {"window": "1h"}}`.
        If one is invalid, nothing is written. Call `rebuild` after changing one that shapes the
        state, such as `counters.half_life`.
        """
        init(self.folder, settings)

    def check(self, *sources: Sources, format: str | None = None) -> Check:
        """Show how `ingest` would read these, and change nothing.

        The result's `suggested_settings` can be passed to `configure`.
        """
        from clickloom.frames import to_inputs
        from clickloom_workers.jobs.ingest import check_ingest

        with progress("Reading"):
            return check_ingest(self._current(), to_inputs(sources), format=format)

    def ingest(self, *sources: Sources, format: str | None = None) -> Ingested:
        """Count the events in frames, files, folders, globs or URLs. None is counted twice.

        A frame is read as the same rows in a Parquet file are. Pass impressions and their clicks
        in one call. `{"clicks": frame}` names a frame, as a file's name would.
        `format` is "metarank" or "ubi" for events in those layouts.
        """
        from clickloom.frames import to_inputs
        from clickloom_workers.jobs.ingest import ingest

        with progress("Ingesting") as move:
            return ingest(self._current(), to_inputs(sources), format=format, on_progress=move)

    def rebuild(self, *, embedding: bool = False, allow_loss: bool = False) -> Rebuilt:
        """Recompute the state from the log, after damage or a change to a setting that shapes it.

        `embedding` learns the word vectors afresh. `allow_loss` goes on even if data would be lost.
        """
        from clickloom_workers.maintenance.rebuild import rebuild

        project, self._scorer = self._current(), None
        with progress("Rebuilding") as move:
            return rebuild(project, embedding=embedding, allow_loss=allow_loss, on_progress=move)

    def dead_letters(self, last: int = 1000) -> pl.DataFrame:
        """The newest records that were rejected: `place`, `cause`, `detail` and `record`."""
        from clickloom_workers.jobs.dead_letters import newest_dead_letters

        return newest_dead_letters(self._current(), last)

    def train(self) -> TrainResult:
        """Fit the click model, and publish it if it passes the gate. `reason` says if not."""
        from clickloom_workers.training.job import train

        with progress("Training") as move:
            return train(self._current(), move)

    def evaluate(self, *, groups: bool = True, search_negative_weight: bool = False) -> Evaluation:
        """Compare the baseline and each embedding method, on a 2:1:1 split of the log by time.

        `groups` also refits without each group of features. It changes nothing in the project.
        """
        from clickloom_workers.evaluation.job import evaluate

        with progress("Evaluating") as move:
            found = evaluate(
                self._current(), search=search_negative_weight, groups=groups, on_progress=move
            )
        return Evaluation.of(found)

    def export(self, *, predict: bool = False) -> pl.DataFrame:
        """Every impression in time order, with `clicked` and its features as of then.

        `predict` adds the live model's `click_probability`, and `in_sample` for the rows that it
        has learned from. For a log that does not fit in memory, use `clickloom export`.
        """
        import polars as pl

        from clickloom_workers.jobs.export import export_frames

        with progress("Exporting") as move:
            return pl.concat(export_frames(self._current(), predict=predict, on_progress=move))

    def history(self, rows: Frame, *, views: Collection[str] | None = None) -> pl.DataFrame:
        """These rows in their order, each with its features as of its `timestamp`.

        Give any of `query`, `user_id` and `ad_id`. `views` names Feast views, such as
        "query_ad_stats" or "prediction". The default is those of the service `click_features`.
        """
        from clickloom.frames import to_polars
        from clickloom_workers.jobs.history import history

        with progress("Reading history"):
            return history(self._current(), to_polars(rows, "rows"), views)

    def score(
        self,
        *,
        ads: Iterable[str | int | Mapping[str, Any]] | Frame,
        query: str | None = None,
        user_id: str | int | None = None,
        position: int = 1,
        features: bool = False,
        explain: bool = False,
        **fields: Any,
    ) -> Scores:
        """The click probability of each ad now. Request and answer are those of HTTP `/score`.

        `ads` holds ids, or mappings such as `{"title": "Gold watches", "bid": 1.2}`, or is a frame
        with such columns. `fields` are `geo`, `device` and the user's attributes, such as `age`.
        """
        from clickloom_workers.serving.in_process import InProcessScorer

        project = self._current()
        self._scorer = self._scorer or InProcessScorer(project)
        if not isinstance(ads, Sequence) and hasattr(type(ads), "columns"):
            from clickloom.frames import to_polars
            from clickloom_featurestore.settings.families import AD_FIELDS
            from clickloom_workers.jobs.columns import with_our_names

            frame = to_polars(ads, "ads")
            ads = with_our_names(frame, ("ad_id", *AD_FIELDS), project.settings).to_dicts()
        request = {"ads": ads, "query": query, "user_id": user_id, "position": position}
        return self._scorer.score(request | {"features": features, "explain": explain} | fields)

    def lookup(
        self,
        *,
        query: str | None = None,
        ad_id: str | int | None = None,
        user_id: str | int | None = None,
        geo: str | None = None,
        device: str | None = None,
        position: int = 1,
        explain: bool = False,
    ) -> Lookup:
        """The features of one query, ad and user now, and the prediction if there is a model."""
        from clickloom_featurestore.storage.keys import as_text
        from clickloom_workers.jobs.lookup import lookup

        if not 1 <= position <= 1_000_000:
            raise ClickloomError(f"position is {position}. Give a number from 1 to 1,000,000.")
        given = {"query": query, "ad_id": ad_id, "user_id": user_id, "geo": geo, "device": device}
        fields = {name: as_text(value) for name, value in given.items()}
        return lookup(self._current(), fields, position=position, explain=explain)

    def neighbors(self, text: str, count: int = 20) -> pl.DataFrame:
        """The words nearest to a text in the embedding: `word` and `cosine`, the nearest first."""
        import polars as pl

        from clickloom_workers.jobs.neighbors import neighbors

        nearest = neighbors(self._current(), text, count)
        return pl.DataFrame(nearest, ["word", "cosine"], orient="row")

    def status(self) -> dict[str, Any]:
        """Event counts, the live model and health checks, with the keys of `status --json`."""
        from datetime import datetime

        import msgspec

        from clickloom_workers.jobs.status import status

        return msgspec.to_builtins(status(self._current()), builtin_types=[datetime])

    def report(self) -> Report:
        """A page of charts: traffic, clicks, and the live model's quality."""
        from clickloom_workers.report.page import render_report

        with progress("Drawing the report") as move:
            return Report(render_report(self._current(), move))

    def _current(self) -> ProjectFolder:
        """The settings are read again whenever clickloom.toml has changed."""
        from clickloom_featurestore.project import Project as ProjectFolder
        from clickloom_featurestore.settings.loading import CONFIG_FILE

        path = self.folder / CONFIG_FILE
        config = path.read_bytes() if path.is_file() else None
        if config is None or config != self._config:
            self._opened = ProjectFolder.open(self.folder)
            self._config, self._scorer = config, None
        return self._opened
