"""A thread for work that no event waits for."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

_NICENESS = 5  # a third of the usual share, so that a busy machine cannot starve it


def _give_way() -> None:
    if sys.platform == "linux":  # elsewhere this would hold for the whole process
        os.nice(_NICENESS)


def background_thread(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, name, _give_way)
