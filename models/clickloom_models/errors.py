"""The one error that users are meant to read."""


class ClickloomError(Exception):
    """A problem the user can fix. The message names what, where and what to do next."""
