"""Prometheus metrics that are read from the project's small files when they are scraped."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError
from clickloom_workers.monitoring.vitals import Vitals, read_vitals
from clickloom_workers.training.result import Outcome

Source = Callable[[Vitals], Iterator[Metric]]
_MEASURES = ("auc", "log_loss", "normalized_entropy", "calibration")


class StateCollector(Collector):
    def __init__(self, project: Project, sources: Sequence[Source]) -> None:
        self._project, self._sources = project, sources

    def collect(self) -> Iterator[Metric]:
        try:
            vitals = read_vitals(self._project)
        except ClickloomError, OSError:
            vitals = None
        is_sound = vitals is not None and not vitals.faults
        yield _gauge("state_readable", "0 if `clickloom status` finds damage", is_sound)
        if vitals:
            for source in self._sources:
                yield from source(vitals)


def age_metrics(vitals: Vitals) -> Iterator[Metric]:
    age_s = max(vitals.now_s - vitals.newest_us / 1e6, 0) if vitals.newest_us else None
    yield _gauge("data_age_seconds", "Since the newest event counted", age_s)


def stream_metrics(vitals: Vitals) -> Iterator[Metric]:
    event_counts, labels = asdict(vitals.event_counts), vitals.labels
    orphans = event_counts.pop("orphan_clicks")  # it falls when their impressions come
    yield _counters("events", "Events read, by what became of them", "outcome", event_counts)
    yield _gauge("orphan_clicks", "Clicks whose impression has not come", orphans)
    yield _gauge("newest_event_timestamp_seconds", "Event time", vitals.newest_us / 1e6 or None)
    closed_s = labels.closed_us / 1e6 if labels.closed_us > 0 else None
    yield _gauge("labels_closed_timestamp_seconds", "Windows have closed up to here", closed_s)
    yield _gauge("click_stream_down", "1 while clicks are missing", vitals.outage is not None)
    unlabelled = sum(each.impressions for each in labels.unlabelled)
    yield _gauge("unlabelled_impressions", "Those that training skips", unlabelled)
    yield _gauge("disk_free_bytes", "On the state's volume", vitals.free_bytes)
    if (beat := vitals.worker) and beat.state in ("running", "stalled"):
        yield _gauge("worker_heartbeat_timestamp_seconds", "When it last took a batch", beat.time_s)
        yield _gauge("brokers_answer", "0 if they cannot be asked for offsets", beat.brokers_answer)
        yield _gauges("lag_messages", "Input not yet committed here", "topic", beat.lag)
        yield _gauges("open_transaction_seconds", "The oldest's age", "topic", beat.transactions_s)
        yield _gauge("lost_messages", "Input that Kafka dropped on its way here", beat.lost)
        for name, meaning in (
            ("lookups", "Entries asked of a table in memory"),
            ("disk_reads", "Keys that had to come from RocksDB"),
            ("evictions", "Times that a table was full"),
        ):
            counts = {table: getattr(use, name) for table, use in beat.tables.items()}
            yield _counters(f"table_{name}", meaning, "table", counts)


def model_metrics(vitals: Vitals) -> Iterator[Metric]:
    yield _gauge("model_version", "The live model, or 0", vitals.version or 0)
    yield _gauge("model_pinned", "1 if new versions do not go live", vitals.pinned)
    if card := vitals.card:
        yield _gauge("model_published_timestamp_seconds", "Live model", card.created.timestamp())
        for name in _MEASURES:
            yield _gauge(f"model_{name}", "On held-out rows", card.metrics.get(name))
    if score := vitals.quality:
        yield _gauge("live_scored_timestamp_seconds", "Event time", score.stop_us / 1e6)
        for name in _MEASURES:
            yield _gauge(f"live_{name}", "On labels since the last score", getattr(score, name))
        yield _gauges("live_drift", "Log odds added since training", "feature", score.drift)
    if vitals.runs:
        run = vitals.runs[-1]
        outcome = run.result.outcome if run.result else "failed"
        outcomes = {each: each == outcome for each in (*get_args(Outcome), "failed")}
        yield _gauges("training_outcome", "1 for that of the last run", "outcome", outcomes)
        yield _gauge("training_finished_timestamp_seconds", "Last run", run.finished.timestamp())
        yield _gauge("training_duration_seconds", "Last run", run.seconds)


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    """None gives no sample."""
    return GaugeMetricFamily(f"clickloom_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"clickloom_{name}", meaning, labels=[label]), values)


def _counters(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    return _filled(CounterMetricFamily(f"clickloom_{name}", meaning, labels=[label]), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
