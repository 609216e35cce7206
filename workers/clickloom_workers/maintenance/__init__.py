"""Looking after the state: verify, migrate, back up, restore, rebuild and forget."""
