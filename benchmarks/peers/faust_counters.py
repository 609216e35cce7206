"""Faust keeping only the impression counters, at least once.

One partition and one RocksDB table hold all the families, so none needs a repartition. Keys and
values are raw bytes. A table's changelog cannot be turned off.

Run it as `worker --without-web`: that command overrides web_enabled.
"""

import os
import signal

import faust
from counting import JOB, Answer, keys_of

answer = Answer()
app = faust.App(
    JOB["topic"],
    broker=f"kafka://{JOB['servers']}",
    store="rocksdb://",
    datadir=JOB["folder"],
    topic_partitions=1,
    topic_disable_leader=True,
    producer_linger=0.1,
    producer_max_batch_size=1 << 19,
    web_enabled=False,
    web_bind="127.0.0.1",
)
counters = app.Table("counters", default=bytes, key_type=bytes, value_type=bytes)


@app.agent(app.topic(JOB["topic"], key_type=bytes))
async def count(events):
    async for event in events:
        answer.start()
        if event["type"] == "impression":
            for key in map(str.encode, filter(None, keys_of(event))):
                counters[key] = (int.from_bytes(counters[key]) + 1).to_bytes(4)
        elif event["type"] == "end":
            await app.producer.flush()
            answer.read_probes(lambda key: int.from_bytes(counters[key.encode()]))
            answer.write()
            os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    app.main()
