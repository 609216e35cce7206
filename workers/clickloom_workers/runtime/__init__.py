"""What every process sets up: its log, its allocator, and how it shows text."""
