"""One HTML page of charts about a project."""
