"""Files as a source of events, and `check`, which reads them without ingesting."""
