"""Queries and ad texts as words, and the features that need nothing more."""
