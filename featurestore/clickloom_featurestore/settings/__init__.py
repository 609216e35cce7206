"""What `clickloom.toml` can say, and how it is loaded."""
