"""Scoring ads over HTTP."""
