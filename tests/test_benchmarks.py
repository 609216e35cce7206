import sys

import pytest

from benchmarks.benchmark import Goal
from benchmarks.page import quote
from benchmarks.stream_peers import QUIX, STREAMS, require_agreement
from benchmarks.timing import BenchmarkError, Child


def test_rerun_replaces_its_own_table_and_goal_and_leaves_the_rest(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("".join(f"Prose.\n<!-- {n} -->\n<!-- /{n} -->\n" for n in ("goals", "a", "b")))
    first = [Goal("Work", "One", 2, 1.0).row(), Goal("Work", "Two", 2, 3.0).row()]
    quote({"a": [{"Rate": 111}], "b": [{"Rate": 222}]}, first, page)
    quote({"a": [{"Rate": 333}]}, [Goal("Work", "One", 2, 2.5).row()], page)
    rows = [line for line in page.read_text().splitlines() if any(map(str.isdigit, line))]
    assert rows == [
        "| Work | One | at least 2x | 2.5x | Yes |",
        "| Work | Two | at least 2x | 3x | Yes |",
        "| 333 |",
        "| 222 |",
    ]
    assert page.read_text().count("Prose.") == 3


def test_goal_is_missed_if_its_condition_is():
    assert Goal("Fit", "Peer", 2, 9.0, unless="it fits better").row()["Met"] == "No: it fits better"


def test_peer_that_counts_in_the_wrong_slot_disagrees():
    everything, ours = [[10, 5], [10, 1]], [[[2, 1, 1.0]]]
    require_agreement(STREAMS, [[everything, [[2, 1], [0, 0]]]], ours)
    with pytest.raises(BenchmarkError):
        require_agreement(STREAMS, [[everything, [[1, 1], [1, 0]]]], ours)
    with pytest.raises(BenchmarkError):
        require_agreement(QUIX, [[everything, [[3, 0], [0, 0]]]], ours)


def test_peak_memory_is_the_childs_alone():
    held = b"x" * (200 << 20)
    with Child(
        [sys.executable, "-c", "import time; x = b'x' * (50 << 20); time.sleep(1)"]
    ) as child:
        assert 50 < child.finish().peak_mib < 100 < len(held) >> 20
