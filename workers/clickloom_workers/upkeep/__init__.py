"""Looking after the state: backups, retention, rebuilding, and forgetting a person."""
