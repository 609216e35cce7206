"""The newest known fields of each ad and user."""
