from tests.trained import shown, trained  # noqa: F401
