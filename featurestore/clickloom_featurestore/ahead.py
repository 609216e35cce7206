"""Overlapping the making of the next item with the use of this one."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def ahead(
    items: Iterable[_Item], unless: Callable[[_Item], bool] = lambda item: False
) -> Generator[_Item, None, None]:
    """The same items, none of them None, each made on another thread one step early.

    After an item that `unless` holds for, the next is made only when it is asked for.
    """
    source = iter(items)
    with ThreadPoolExecutor(1, "ahead") as thread:
        coming = None
        while (item := coming.result() if coming else next(source, None)) is not None:
            coming = None if unless(item) else thread.submit(next, source, None)
            yield item
