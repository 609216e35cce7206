"""Whether each part of a project is well, in a sentence. The limits are those of the alerts."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from humanfriendly import format_size, format_timespan
from msgspec.structs import astuple

from clickloom_featurestore.log.manifest import EventCounts
from clickloom_workers.monitoring.heartbeat import Heartbeat
from clickloom_workers.monitoring.vitals import Vitals
from clickloom_workers.runtime.display import moment

Level = Literal["idle", "ok", "warning", "problem"]
_Finding = tuple[Level, str]
_STALE_S, _UNTRAINED_S = 600, 2 * 86_400
_LEAST_JOINED, _MOST_REJECTED, _MOST_MISCALIBRATED = 0.9, 0.01, 0.25
_LEAST_CLICKS = 50  # for a join rate to mean anything
_FAR_BEHIND_US = 30 * 86_400_000_000
_LEAST_FREE_BYTES = 1 << 30
_HANGING_S = 600  # twice the most that cluster.timeout can be


class Check(msgspec.Struct, frozen=True):
    part: str
    level: Level
    message: str


def run_checks(vitals: Vitals) -> list[Check]:
    parts = {
        "state": _state,
        "worker": _worker,
        "events": _events,
        "clicks": _clicks,
        "model": _model,
        "training": _training,
        "quality": _quality,
        "disk": _disk,
    }
    return [Check(part, *check(vitals)) for part, check in parts.items()]


def verdict(checks: Sequence[Check]) -> _Finding:
    """The worst level, and a headline."""
    for level, headline in (("problem", "Needs attention"), ("warning", "Worth a look")):
        if found := [check for check in checks if check.level == level]:
            return found[0].level, f"{headline}: {', '.join(check.part for check in found)}"
    return "ok", "All is well"


def kafka_fault(beat: Heartbeat) -> str | None:
    """What keeps events from a worker whose brokers answer, and will not mend by itself."""
    if hanging := [topic for topic, age_s in beat.transactions_s.items() if age_s > _HANGING_S]:
        return (
            f"A transaction on {', '.join(hanging)} has been open for over ten minutes, and "
            "nothing after it can be read. If `kafka-transactions.sh find-hanging` lists it, end "
            "it with `kafka-transactions.sh abort`."
        )
    if beat.lost:
        return (
            f"Up to {beat.lost:,} input messages are not counted: Kafka dropped a transaction "
            "that it had committed. Stop the join workers, and start one with --reset-offsets "
            "while the input topics still hold them."
        )
    return None


def _ago(vitals: Vitals, time_s: float) -> str:
    return f"{format_timespan(max(round(vitals.now_s - time_s), 0), max_units=1)} ago"


def _is_running(vitals: Vitals) -> bool:
    return vitals.worker is not None and vitals.worker.state == "running"


def _is_stale(vitals: Vitals) -> bool:
    return vitals.now_s > vitals.newest_us / 1e6 + _STALE_S


def _judged(vitals: Vitals) -> tuple[EventCounts, str]:
    """A long good past must not hide a bad present, so a running worker is judged on its latest."""
    if vitals.worker and _is_running(vitals):
        span = format_timespan(round(vitals.worker.recent_s), max_units=1)
        return vitals.worker.recent, f" in the last {span}"
    return vitals.event_counts, ""


def _state(vitals: Vitals) -> _Finding:
    if not vitals.faults:
        return "ok", "No damage is known. `clickloom verify` reads every file."
    others = len(vitals.faults) - 1
    return "problem", vitals.faults[0] + f" `clickloom verify` lists {others} more." * (others > 0)


def _worker(vitals: Vitals) -> _Finding:
    if (beat := vitals.worker) is None:
        return "idle", "None has run here."
    last = _ago(vitals, beat.time_s)
    match beat.state:
        case "starting":
            return "warning", f"Began starting {last}, and is not consuming yet."
        case "stopped":
            return "warning", f"Stopped {last}. Start `clickloom worker`."
        case "died":
            return "problem", f"Died; last heard {last}. Read its log, and start it again."
        case "stalled":
            return "problem", f"Alive, but its last batch was {last}. Read its log."
    if not beat.brokers_answer:
        return "problem", "Running, but the brokers do not answer for its topics. Read its log."
    if fault := kafka_fault(beat):
        return "problem", fault
    if not beat.lag:
        return "ok", "Running."
    lag, rate = sum(beat.lag.values()), beat.recent.impressions / max(beat.recent_s, 1)
    message = f"Running, {lag:,} messages behind, at {rate:,.0f} impressions a second."
    if not (lag and _is_stale(vitals)):
        return "ok", message
    advice = "" if rate else " Read its log, and in a cluster the join workers'."
    return "warning", message + advice


def _events(vitals: Vitals) -> _Finding:
    event_counts, when = _judged(vitals)
    if event_counts.rejected > _MOST_REJECTED * max(records := sum(astuple(event_counts)), 0):
        share = f"{event_counts.rejected / max(records, 1):.1%} of records were rejected{when}"
        return "warning", f"{share}. `clickloom dead-letters` shows why."
    if not vitals.latest_stamp_us:
        return "idle", "None yet. Run `clickloom ingest FILE` or `clickloom worker`."
    if vitals.latest_stamp_us > vitals.newest_us:
        newest = f"The newest is from {moment(vitals.newest_us)}. " if vitals.newest_us else ""
        return "warning", (
            f"{newest}Some are stamped later, up to {moment(vitals.latest_stamp_us)}, and count "
            "once the stream gets there. Check the clock that stamped them, and input.time_zone."
        )
    if vitals.last_read_us < vitals.newest_us - _FAR_BEHIND_US:
        return "warning", (
            f"The newest is from {moment(vitals.newest_us)}, but those read last end at "
            f"{moment(vitals.last_read_us)}. If the later ones have wrong timestamps, raise "
            "input.max_outliers and run `clickloom rebuild`."
        )
    if not _is_running(vitals):
        return "ok", f"The newest is from {moment(vitals.newest_us)}."
    newest = _ago(vitals, vitals.newest_us / 1e6)
    return "warning" if _is_stale(vitals) else "ok", f"The newest is from {newest}."


def _clicks(vitals: Vitals) -> _Finding:
    if outage := vitals.outage:
        return "problem", (
            f"The stream has died or collapsed: {outage.clicks:,} clicks on "
            f"{outage.impressions:,} impressions since {moment(outage.start_us)}. "
            "Nothing is learned or published until it is back."
        )
    event_counts, when = _judged(vitals)
    if not (
        came := event_counts.clicks + max(event_counts.orphan_clicks, 0) + event_counts.late_clicks
    ):
        return "idle", f"None{when or ' yet'}."
    message = f"{event_counts.clicks / came:.1%} joined their impression{when}."
    if came >= _LEAST_CLICKS and event_counts.clicks < _LEAST_JOINED * came:
        is_late = event_counts.late_clicks > event_counts.orphan_clicks
        remedy = "Raise join.window." if is_late else "Check that their ids match."
        return "warning", f"Only {message} {remedy}"
    return "ok", message


def _model(vitals: Vitals) -> _Finding:
    if vitals.version and vitals.card is None:
        return "warning", f"Version {vitals.version} is live, and its card cannot be read."
    if (card := vitals.card) is None:
        return (
            "warning" if vitals.event_counts.impressions else "idle",
            "None yet. Run `clickloom train`.",
        )
    state = "live and pinned" if vitals.pinned else "live"
    published = _ago(vitals, card.created.timestamp())
    return "ok", f"Version {card.version} is {state}, published {published}."


def _training(vitals: Vitals) -> _Finding:
    if not vitals.runs:
        return "idle", "No run here yet."
    run = vitals.runs[-1]
    last = _ago(vitals, run.finished.timestamp())
    if run.result is None:
        return "problem", f"Failed {last}: {run.error}"
    is_overdue = _is_running(vitals) and vitals.now_s > run.finished.timestamp() + _UNTRAINED_S
    is_well = run.result.outcome != "unfit" and not is_overdue
    return "ok" if is_well else "warning", f"Ran {last}. {run.result.reason}"


def _quality(vitals: Vitals) -> _Finding:
    if (score := vitals.quality) is None:
        return "idle", "Not scored on new labels yet."
    auc, entropy, calibration = score.auc, score.normalized_entropy, score.calibration
    if auc is None or entropy is None or calibration is None:
        return "warning", f"Undefined on the last {score.impressions:,} impressions."
    message = (
        f"AUC {auc:.3f}, normalized entropy {entropy:.3f} and calibration {calibration:.2f} "
        f"on {score.impressions:,} new impressions."
    )
    if entropy >= 1 or abs(calibration - 1) > _MOST_MISCALIBRATED:
        return "problem", f"{message} Retrain, or `clickloom models rollback`."
    return "ok", message


def _disk(vitals: Vitals) -> _Finding:
    free = format_size(vitals.free_bytes, binary=True)
    if vitals.free_bytes < _LEAST_FREE_BYTES:
        return "warning", f"Only {free} free. Make room, or shorten retention.log."
    return "ok", f"{free} free."
