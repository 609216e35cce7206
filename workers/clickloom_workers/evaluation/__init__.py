"""What each embedding method and each group of features earns on a log."""
