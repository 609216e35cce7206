"""What runs: sources, decoding, the join, stages, jobs and the command line."""
