"""Quix Streams keeping only the impression counters: no join, decay, embedding or log.

Run in the peers' environment. Every message has one key, so all counters share one state and no
family needs a repartition, which is the cheapest way that Quix can do this.
"""

import json
import sys
import time

from quixstreams import Application

servers, topic, folder, count, families, ad_id = sys.argv[1:]
FAMILIES = json.loads(families)
started_s = []


def add(event, state):
    if not started_s:
        started_s.append(time.process_time())
    for name, fields in FAMILIES.items():
        values = [event.get(field) for field in fields]
        if None not in values:
            key = f"{name}|{values}|{event['position']}"
            state.set(key, state.get(key, 0) + 1)
    shown_on_top = event["ad_id"] == ad_id and event["position"] == 1
    return state.get(f"ad|{[ad_id]}|1") if shown_on_top else 0


app = Application(
    servers, consumer_group=topic, auto_offset_reset="earliest", state_dir=folder, loglevel="ERROR"
)
highest = [0]
stream = app.dataframe(app.topic(topic)).apply(add, stateful=True)
stream.update(lambda value: highest.append(value) if value else None)
app.run(count=int(count), collect=False)
print(json.dumps({"cpu_s": time.process_time() - started_s[0], "top_count": highest[-1]}))
