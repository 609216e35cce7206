"""The Parquet log. Its manifest is the one commit point of the whole state."""
