"""The maths, on arrays. Nothing here knows Kafka, RocksDB or Feast."""
