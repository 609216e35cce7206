"""A low scheduling priority, for work that no event waits for."""

import os
import sys
from contextlib import suppress

_NICENESS = 10  # a tenth of the usual share: a busy machine slows it, and cannot starve it


def give_way() -> None:
    """Lower the calling thread's priority. Only on Linux: elsewhere it would affect the process."""
    if sys.platform == "linux":
        with suppress(PermissionError):  # a sandbox may forbid it
            os.nice(_NICENESS)
