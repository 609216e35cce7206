"""The command line. Commands parse and print, and import their work only when run."""
