"""Computing an iterator's next item on another thread, while the caller uses the current one."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing


def prefetched_on_request[Item](
    items: Iterable[Item],
) -> Generator[tuple[Item, Callable[[], object]]]:
    """Yields each item with a function that starts computing the next. No item may be None."""
    source = iter(items)
    following: Future[Item | None] | None = None
    with ThreadPoolExecutor(1, "prefetch") as thread:

        def prefetch() -> Future[Item | None]:
            nonlocal following
            if following is None:
                following = thread.submit(next, source, None)
            return following

        while (item := prefetch().result()) is not None:
            following = None
            yield item, prefetch


def prefetched[Item](items: Iterable[Item]) -> Generator[Item]:
    """The same items, each computed while the previous one is in use."""
    with closing(prefetched_on_request(items)) as pairs:
        for item, prefetch in pairs:
            prefetch()
            yield item
