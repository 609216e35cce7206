"""The join role: decodes a share of the input, and appends it to the events topic."""

import logging
import time
from contextlib import closing
from dataclasses import replace
from threading import Event

import polars as pl
from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition

from clickloom_featurestore.settings.settings import Settings
from clickloom_workers.cluster.envelope import pack
from clickloom_workers.cluster.group import FRESH_S, HEARTBEAT_S, OffsetMetadata, Peers
from clickloom_workers.cluster.membership import Membership
from clickloom_workers.cluster.origin import Origin, find_origin
from clickloom_workers.cluster.topics import Names
from clickloom_workers.cluster.transactions import Transactions
from clickloom_workers.events.batch import Batch, Kind
from clickloom_workers.kafka.client import open_admin, open_consumer
from clickloom_workers.kafka.dead_letters import DeadLetterTopic
from clickloom_workers.kafka.outgoing import Outgoing
from clickloom_workers.kafka.reader import TopicReader
from clickloom_workers.kafka.source import Position
from clickloom_workers.kafka.topics import TopicWatch
from clickloom_workers.kafka.watermark import Partition, Watermark, release_bound_us

_log = logging.getLogger(__name__)


class Relay:
    def __init__(self, settings: Settings, origin: Origin, format: str | None) -> None:
        self._token, start = origin.token, Position.of(origin.position)
        kafka, self._names = settings.kafka, Names.of(settings)
        self._kafka, self._start, self._group = kafka, start, self._names.join_group
        self._peers = Peers(settings, self._group, self._token)
        self._topics = TopicWatch(open_admin(kafka), kafka.topics, {})
        self._membership = Membership(settings, self._group, kafka.topics)
        self._consumer = open_consumer(kafka, self._group)
        self._reader = TopicReader(self._consumer, settings, format)
        self._transactions = Transactions(settings, self._group)
        self._letters = DeadLetterTopic(kafka)
        self._watermark = Watermark(settings.join.lateness.us, 0, time.time())
        self._in_step = False  # whether the reader stands at the group's offsets
        self._sent_s = 0.0
        self._since: dict[Partition, int] = {}  # the offsets that this cluster last committed

    def step(self, stop: Event) -> None:
        self._topics.refresh()
        self._in_step &= not self._membership.changed()
        self._in_step = self._in_step or self._resume()
        if not self._in_step or not self._reader.progress:
            stop.wait(0.1)
            return
        fetched = self._reader.fetch()
        others = self._peers.progress(self._topics.partitions - set(self._reader.progress))
        live_us = (time.time() - FRESH_S) * 1e6  # partitions past this time hold nobody back
        batch = self._reader.release(
            release_bound_us(
                progress
                for (topic, _), progress in others.items()
                if topic == self._kafka.impressions_topic and progress.read_us < live_us
            )
        )
        if others and fetched:
            # Send buffered `ad` records now: other workers may emit impressions that need them.
            ads = pl.concat(fetched).filter(kind=Kind.AD).select(batch.events.columns)
            batch = replace(batch, events=pl.concat([ads, batch.events]), previews=len(ads))
        progress = [*self._reader.progress.values(), *others.values()]
        due = fetched or time.monotonic() > self._sent_s + HEARTBEAT_S
        if due or not batch.is_empty:
            # Outside the transaction: a dead letter that the topic refuses would always abort it.
            self._letters.send(batch.rejects, stop)
            self._send(replace(batch, watermark_us=self._watermark.time_us(progress, time.time())))

    def close(self) -> None:
        self._membership.close()
        self._peers.close()
        self._reader.close()

    def _resume(self) -> bool:
        self._reader.drop(list(self._reader.progress))
        self._consumer.unassign()
        if not self._topics.found_all or not self._transactions.connect():
            return False
        wanted = [TopicPartition(*partition) for partition in self._membership.partitions]
        try:
            # This waits for any open transaction of the partitions' last owner.
            committed = self._consumer.committed(wanted, timeout=2) if wanted else []
        except KafkaException as error:
            _log.warning(
                "Waiting for the offsets of group %s: %s. If this lasts while the brokers are up, "
                "look for a hanging transaction with `kafka-transactions.sh find-hanging`.",
                self._group,
                error.args[0].str(),
            )
            return False
        if any(each.error for each in committed):
            return False
        self._since = {}
        for each in committed:
            partition, metadata = (each.topic, each.partition), OffsetMetadata.of(each)
            if metadata and metadata.token != self._token:  # from an earlier cluster of this name
                metadata, each.offset = None, OFFSET_BEGINNING
            if metadata:
                self._topics.require_id(each.topic, metadata.topic_id)
                self._since[partition] = each.offset
            elif each.offset < 0 and partition in self._start.offsets:
                self._topics.require_id(each.topic, self._start.topic_ids[each.topic])
            read = metadata.read if metadata else None
            passed_us = metadata.progress.passed_us if metadata else 0
            if each.offset < 0:
                read = self._start.fingerprints.get(partition)
                each.offset = self._start.offsets.get(partition, OFFSET_BEGINNING)
            self._reader.start(partition, each.offset, read, passed_us)
        self._consumer.assign([TopicPartition(p.topic, p.partition, p.offset) for p in committed])
        return True

    def _send(self, batch: Batch) -> None:
        ids, progress, offsets = self._topics.ids, self._reader.progress, self._reader.offsets
        read, serial = self._reader.fingerprints, self._sent_s
        packed = pack(batch, Position(ids, self._since), Position(ids, offsets, read))
        messages = [Outgoing(self._names.events, message) for message in packed]
        listed = []
        for at, offset in offsets.items():
            metadata = OffsetMetadata(self._token, ids[at[0]], progress[at], serial, read.get(at))
            listed.append(TopicPartition(*at, offset, metadata.text()))
        self._in_step = self._transactions.commit(messages, listed, self._membership.proof)
        self._sent_s, self._since = time.monotonic(), dict(offsets)


def run_relay(stop: Event, settings: Settings, format: str | None) -> None:
    if origin := find_origin(settings, stop):
        with closing(Relay(settings, origin, format)) as relay:
            while not stop.is_set():
                relay.step(stop)
