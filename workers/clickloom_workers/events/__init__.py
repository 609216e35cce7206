"""From bytes to events: formats, field mapping and validation, for every source."""
