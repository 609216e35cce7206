"""`python -m clickloom_workers` is the `clickloom` command."""

from clickloom_workers.cli.main import main

main()
