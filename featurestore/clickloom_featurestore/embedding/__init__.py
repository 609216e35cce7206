"""The embedding matrix that processes share, and its snapshots."""
