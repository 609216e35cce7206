from clickloom_workers.kafka.watermark import Watermark

SECOND_US = 1_000_000


def two_partitions():
    watermark = Watermark(lateness_us=5 * SECOND_US, newest_us=0, now_s=0)
    for partition, seconds in (("impressions", 900), ("clicks", 100)):
        watermark.fell_behind(partition)
        watermark.saw(partition, seconds * SECOND_US, now_s=0)
    return watermark


def test_partition_that_is_behind_holds_it_back_however_long():
    watermark = two_partitions()
    watermark.caught_up("impressions")
    assert watermark.time_us(now_s=1e6) == 95 * SECOND_US


def test_partition_with_nothing_to_fetch_does_not_hold_it_back():
    watermark = two_partitions()
    watermark.caught_up("clicks")
    assert watermark.time_us(now_s=60) == 895 * SECOND_US


def test_partition_not_yet_heard_from_holds_it_at_the_start():
    watermark = two_partitions()
    watermark.fell_behind("new")
    assert watermark.time_us(now_s=60) < 0


def test_silent_stream_advances_with_the_clock():
    watermark = two_partitions()
    watermark.caught_up("impressions")
    watermark.caught_up("clicks")
    assert watermark.time_us(now_s=60) == 955 * SECOND_US
