import pytest

from clickloom_workers.kafka.watermark import PartitionProgress, Watermark, release_bound_us

SECOND_US = 1_000_000


def at(seconds, behind=False, held=0):
    return PartitionProgress(seconds * SECOND_US, seconds * SECOND_US, behind, held)


@pytest.mark.parametrize(
    ("partitions", "seconds"),
    [
        pytest.param([at(900), at(100, behind=True)], 95, id="one that is behind holds it back"),
        pytest.param([at(900), at(100, held=1)], 95, id="so do events not yet passed on"),
        pytest.param([at(900), PartitionProgress()], -5, id="and a partition not yet heard from"),
        pytest.param([at(900, behind=True), at(100)], 895, id="an idle one does not"),
        pytest.param([at(900), at(100)], 955, id="a silent stream follows the clock"),
        pytest.param([at(4000), at(100)], 1055, id="a stamp from the future does not pass it"),
    ],
)
def test_watermark_a_minute_after_the_last_event(partitions, seconds):
    watermark = Watermark(lateness_us=5 * SECOND_US, newest_us=0, now_s=1000)
    watermark.time_us(partitions, now_s=1000)
    assert watermark.time_us(partitions, now_s=1060) == seconds * SECOND_US


def test_events_wait_only_for_partitions_that_are_behind():
    assert release_bound_us([at(5), at(7, behind=True), at(9, behind=True)]) == 7 * SECOND_US
