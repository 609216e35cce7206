"""The most that one record may hold. Each is far above real use."""

MAX_RECORD_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_VALUES = 250_000
MAX_COLUMNS = 10_000
MAX_TEXT_BYTES = 32 << 10
MAX_EVENT_BYTES = 768 << 10  # of text; the cluster sends an event in one Kafka message
MAX_ADS = 2000
MAX_POSITION = 1_000_000
MAX_COUNT = 100_000_000  # of impressions in an aggregated row
