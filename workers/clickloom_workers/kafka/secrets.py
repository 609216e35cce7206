"""Keeping credentials out of the messages that other libraries write."""

import re
from typing import Any

_SECRET_KEY = re.compile(r"password|secret|passphrase|token$|key\.pem|user\.info|\.config$")
_USER_INFO = re.compile(r"(?<=//)\S*@")  # a password may hold a slash
_HIDDEN = "[hidden]"


class Secrets:
    """The secret values in a client's table of properties."""

    def __init__(self, table: dict[str, Any]) -> None:
        values = {str(value) for key, value in table.items() if _SECRET_KEY.search(key)}
        values |= {value.partition(":")[2] for value in values}
        self._values = sorted(filter(None, values), key=len, reverse=True)

    def hidden_in(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, _HIDDEN)
        return _USER_INFO.sub(f"{_HIDDEN}@", text)
