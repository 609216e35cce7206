"""Decayed counts of impressions and clicks, for each key of each family."""
