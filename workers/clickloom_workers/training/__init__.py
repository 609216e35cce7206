"""Retraining: from the log to a published model, once or on a schedule."""
