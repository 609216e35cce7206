"""A time limit on receiving a request. uvicorn limits only the idle time after a response."""

import asyncio

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clickloom_workers.serving.messages import Problem

_REQUEST_S = 10  # longer than uvicorn keeps an idle connection, which it closes in silence
_BODY = msgspec.json.encode(Problem(f"The request took over {_REQUEST_S} s to arrive. Resend it."))
_TIMED_OUT = (
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


class DeadlineProtocol(HttpToolsProtocol):
    """Closes a connection whose request is incomplete 10 s after connecting or responding."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._due_s = self.loop.time() + _REQUEST_S
        self._timer = self.loop.call_later(_REQUEST_S, self._check)

    def on_response_complete(self) -> None:
        self._due_s = self.loop.time() + _REQUEST_S  # cheaper than a new timer for each request
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        cycle, left_s = self.cycle, self._due_s - self.loop.time()
        is_receiving = cycle is not None and cycle.more_body
        is_answering = cycle is not None and not (is_receiving or cycle.response_complete)
        if left_s > 0 or is_answering:
            self._timer = self.loop.call_later(max(left_s, 1), self._check)
        elif not self.transport.is_closing():
            if is_receiving and not cycle.response_started:
                self.transport.write(_TIMED_OUT)
            self.transport.close()
