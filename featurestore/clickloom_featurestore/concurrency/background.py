"""Work that no event waits for gives way to the rest."""

import os
import sys
from contextlib import suppress

_NICENESS = 10  # a tenth of the usual share: a busy machine slows it, and cannot starve it


def give_way() -> None:
    """For the calling thread. Elsewhere than on Linux it would hold for the whole process."""
    if sys.platform == "linux":
        with suppress(PermissionError):  # a sandbox may forbid it
            os.nice(_NICENESS)
