"""Published click models, and the one that is live."""
