"""Progress bars for a notebook or a terminal. Anywhere else, nothing is printed."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from clickloom_workers.runtime.progress import OnProgress, ignore_progress, terminal_bar


def progress(label: str) -> AbstractContextManager[OnProgress]:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _notebook_bar(label)
    if sys.stderr and sys.stderr.isatty():
        return terminal_bar(label)
    return nullcontext(ignore_progress)


@contextmanager
def _notebook_bar(label: str) -> Iterator[OnProgress]:
    """Plain HTML. Rich's and tqdm's notebook bars need ipywidgets, which many notebooks lack."""
    from IPython.display import display

    def bar(percent: int | None) -> dict[str, str]:
        value, text = ("", "") if percent is None else (f' value="{percent}"', f" {percent}%")
        html = f'{label} <progress max="100"{value}></progress>{text}'
        return {"text/html": html, "text/plain": label + text}

    handle, shown = display(bar(None), raw=True, display_id=True), None

    def move(done: int, total: int) -> None:
        nonlocal shown
        if (percent := 100 * done // max(total, 1)) != shown:
            shown = percent
            handle.update(bar(percent), raw=True)

    try:
        yield move
    except BaseException:
        handle.update({"text/plain": f"{label} stopped."}, raw=True)
        raise
    move(1, 1)
