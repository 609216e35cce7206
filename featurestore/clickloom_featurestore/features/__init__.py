"""What each feature is, and reading features as of now or of a past moment."""
