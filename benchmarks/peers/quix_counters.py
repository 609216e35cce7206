"""Quix Streams keeping only the impression counters.

Every message has one key, so all counters share one state and no family needs a repartition. Its
changelog is off, as our state is local too. Rare commits let its cache absorb repeated keys.
"""

from counting import JOB, Answer, keys_of
from quixstreams import Application

answer = Answer()
app = Application(
    JOB["servers"],
    consumer_group=JOB["topic"],
    auto_offset_reset="earliest",
    state_dir=JOB["folder"],
    use_changelog_topics=False,
    commit_interval=30,
    loglevel="ERROR",
)


def count(event, state):
    answer.start()
    if event["type"] == "impression":
        for key in filter(None, keys_of(event)):
            state.set(key, state.get(key, 0) + 1)
    elif event["type"] == "end":
        answer.read_probes(lambda key: state.get(key, 0))
        app.stop()


app.dataframe(app.topic(JOB["topic"])).update(count, stateful=True)
app.run(collect=False)  # it commits before it returns
answer.write()
