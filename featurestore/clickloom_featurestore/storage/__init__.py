"""How bytes are kept: a hash table in front of RocksDB, atomic files, checksums and locks."""
