"""Overlapping the making of the next item with the use of this one."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched_on_request(
    items: Iterable[_Item],
) -> Generator[tuple[_Item, Callable[[], object]], None, None]:
    """Each item, none of them None, with a call that starts making the next on another thread."""
    source = iter(items)
    with ThreadPoolExecutor(1, "ahead") as thread:
        start = partial(thread.submit, next, source, None)
        cue = cache(start)  # so that only its first call counts
        while (item := cue().result()) is not None:
            yield item, (cue := cache(start))


def prefetched(items: Iterable[_Item]) -> Generator[_Item, None, None]:
    """The same items, each made one step early."""
    with closing(prefetched_on_request(items)) as pairs:
        for item, cue in pairs:
            cue()
            yield item
