"""The Feast online and offline stores, and the repo that describes their views."""
