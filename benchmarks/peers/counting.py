"""What the Python stream processors share: their job, the counters' keys, and the clock.

The topic ends with a record of type "end". A peer then writes its CPU time, and what it has counted
for each probe: [probe][family][slot] holds [impressions, clicks].
"""

import json
import os
import time
from bisect import bisect_right
from pathlib import Path

JOB = json.loads(Path(os.environ["PEER_JOB"]).read_text())
_POSITIONS, _AGE_BANDS = JOB["positions"], JOB["age_bands"]
_FAMILIES = [(f"{number}|", fields) for number, fields in enumerate(JOB["families"])]


def keys_of(event):
    """One for each family, or None where a field is missing."""
    if event.get("age") is not None:
        event["age_band"] = str(bisect_right(_AGE_BANDS, event["age"]))
    slot, keys = f"|{bisect_right(_POSITIONS, event['position'])}", []
    for start, fields in _FAMILIES:
        values = [*map(event.get, fields)]
        keys.append(None if None in values else start + "|".join(values) + slot)
    return keys


class Answer:
    """The clock runs from the first event, and not while the probes are read."""

    started_s = None

    def start(self):
        self.started_s = self.started_s or time.process_time()

    def read_probes(self, count_of):
        paused_s, self._counts = time.process_time(), []
        for probe in JOB["probes"]:
            by_slot = [keys_of(probe | {"position": first}) for first in _POSITIONS]
            families = zip(*by_slot, strict=True)
            self._counts.append([[[count_of(k) if k else 0, 0] for k in each] for each in families])
        self.started_s += time.process_time() - paused_s

    def write(self):
        found = {"cpu_s": time.process_time() - self.started_s, "counts": self._counts}
        Path(JOB["answer"]).write_text(json.dumps(found))
