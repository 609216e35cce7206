"""Bytes to events: files, messages, and the layouts that they come in."""
