"""Small records under 64-bit keys: a table of bounded size in front of RocksDB."""
