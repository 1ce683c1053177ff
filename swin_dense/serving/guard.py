"""Which requests the server admits, decided from their headers before any body is read."""

import asyncio
import hmac
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_SECONDS = 60  # so that a stalled upload gives up its place in the queue
_DRAIN_SECONDS = 5


class Guard:
    """ASGI middleware for the token, the limits on bodies and the queue, and foreign web pages.

    Args:
        token: what a POST and the `private` paths need as `Authorization: Bearer`. Without one,
            the server is on loopback, and answers only to a loopback name or to `host`.
        max_queue: the most POST requests that are being uploaded, waiting or running.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        host: str,
        token: str | None,
        private: tuple[str, ...],
        max_body_mb: float,
        max_queue: int,
    ) -> None:
        self._app, self._host, self._token, self._private = app, host, token, private
        self._max_body_mb, self._max_queue = max_body_mb, max_queue
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(receive, send, self._max_body_mb)
        headers, is_post = Headers(scope=scope), scope["method"] == "POST"
        try:
            if self._token is None:
                self._refuse_other_sites(headers)
            elif is_post or scope["path"] in self._private:
                self._require_token(headers, self._token)
            exchange.require_size(int(headers.get("content-length", 0)))
            if is_post and self._in_flight >= self._max_queue:
                raise HTTPException(
                    503,
                    f"The queue is full, at {self._max_queue} request(s). Try again shortly.",
                    {"Retry-After": "1"},
                )
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            await answer(scope, exchange.receive, exchange.send)
        else:
            self._in_flight += is_post
            try:
                await self._app(scope, exchange.receive, exchange.send)
            finally:
                self._in_flight -= is_post
        await exchange.finish()

    def _refuse_other_sites(self, headers: Headers) -> None:
        """Any web page can make its visitor's browser send requests to loopback.

        It can post a form there, which has the page's Origin. Or it can point its own name at
        127.0.0.1 (DNS rebinding) to read the answers too, and then that name is the Host.
        """
        host = headers.get("host", "")
        if not self._is_own_name(host):
            raise HTTPException(
                403,
                "Without a token, this server answers only to localhost and loopback addresses. "
                "To reach it by another name or through a proxy, start it with a token.",
            )
        if headers.get("origin") not in (None, f"http://{host}"):
            raise HTTPException(403, "Pages of other sites may not use this server.")

    def _is_own_name(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._host.lower()) or ip_address(name).is_loopback
        except ValueError:
            return False

    @staticmethod
    def _require_token(headers: Headers, token: str) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), token.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise HTTPException(
                401,
                "Send the server's token in the header `Authorization: Bearer TOKEN`.",
                {"WWW-Authenticate": "Bearer"},
            )


class _Exchange:
    """One request's body and its answer, with the limits on the body's size and time."""

    def __init__(self, receive: Receive, send: Send, max_body_mb: float) -> None:
        self._receive, self._send, self._max_body_mb = receive, send, max_body_mb
        self._clock = asyncio.get_running_loop().time
        self._deadline = self._clock() + UPLOAD_SECONDS
        self._size, self._body_has_ended, self._end_is_held = 0, False, False

    def require_size(self, size: int) -> None:
        if size > self._max_body_mb * 1e6:
            raise HTTPException(413, f"The body is past the limit of {self._max_body_mb:g} MB.")

    async def receive(self) -> Message:
        if self._body_has_ended:  # The next message is the client's hanging up.
            return await self._receive()
        try:
            message = await asyncio.wait_for(self._receive(), self._deadline - self._clock())
        except asyncio.TimeoutError:
            detail = f"The body did not arrive within {UPLOAD_SECONDS} seconds."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        self._body_has_ended = not message.get("more_body")
        self._size += len(message.get("body", b""))
        self.require_size(self._size)  # A chunked body states no length.
        return message

    async def send(self, message: Message) -> None:
        is_end = message["type"] == "http.response.body" and not message.get("more_body")
        self._end_is_held = is_end and not self._body_has_ended
        await self._send({**message, "more_body": True} if self._end_is_held else message)

    async def finish(self) -> None:
        """After an early answer, discards the rest of the body for a few seconds.

        Most clients read only once they have sent everything. If the connection were closed
        before that, they would report a broken pipe and never see the 413 or the 503.
        """

        async def discard_body() -> None:
            while (await self._receive()).get("more_body"):
                pass

        if self._end_is_held:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(discard_body(), _DRAIN_SECONDS)
            await self._send({"type": "http.response.body"})
