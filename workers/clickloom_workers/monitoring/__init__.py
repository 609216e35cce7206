"""Seeing into a running project: its vital signs, metrics and logs."""
