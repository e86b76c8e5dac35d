"""Simulated services. The request header `X-Cost` multiplies a request's service time."""

import asyncio
import contextlib
import heapq
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

# Ends every successful body, so that a client detects a truncated stream.
END_MARKER = b"done"
# The standard deviation of the logarithm of a worker's service time.
SERVICE_TIME_SIGMA = 0.3


@dataclass(frozen=True)
class Exchange:
    path: str
    cost: float
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send_response(self, status: int = 200) -> None:
        head = f"HTTP/1.1 {status} Status\r\nContent-Length: {len(END_MARKER)}\r\n\r\n"
        self.writer.write(head.encode() + END_MARKER)

    def start_stream(self, content_type: str) -> None:
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked"
        self.writer.write(f"{head}\r\n\r\n".encode())

    def send_chunk(self, data: bytes = b"data: token\n\n") -> None:
        self.writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    def finish_stream(self) -> None:
        self.send_chunk(END_MARKER)
        self.send_chunk(b"")


Service = Callable[[Exchange], Awaitable[None]]


@dataclass
class FixedLatency:
    """A service with unlimited capacity."""

    seconds: float
    status: int = 200

    async def __call__(self, exchange: Exchange) -> None:
        await asyncio.sleep(self.seconds * exchange.cost)
        exchange.send_response(self.status)


class WorkerPool:
    """Workers behind an unbounded FIFO queue. A disconnect does not cancel a request's work."""

    def __init__(self, worker_count: int, seconds: float, sends_head_first: bool = False) -> None:
        self.idle_times = [0.0] * worker_count
        self.seconds = seconds
        self.sends_head_first = sends_head_first
        self.rng = random.Random(1)

    async def __call__(self, exchange: Exchange) -> None:
        now = time.monotonic()
        factor = self.rng.lognormvariate(-(SERVICE_TIME_SIGMA**2) / 2, SERVICE_TIME_SIGMA)
        finished_at = max(now, self.idle_times[0]) + self.seconds * exchange.cost * factor
        heapq.heapreplace(self.idle_times, finished_at)
        if self.sends_head_first:
            exchange.start_stream("text/html")
            exchange.send_chunk()
        await asyncio.sleep(finished_at - now)
        if self.sends_head_first:
            exchange.finish_stream()
        else:
            exchange.send_response()


@dataclass
class TokenStream:
    """An inference server. Above `batch_size` streams, all slow down in proportion."""

    batch_size: int
    token_count: int
    token_seconds: float
    stream_count: int = 0

    async def __call__(self, exchange: Exchange) -> None:
        self.stream_count += 1
        exchange.start_stream("text/event-stream")
        for _ in range(self.token_count):
            await asyncio.sleep(self.token_seconds * max(1, self.stream_count / self.batch_size))
            if exchange.reader.at_eof() or exchange.writer.is_closing():
                break
            exchange.send_chunk()
        else:
            exchange.finish_stream()
        self.stream_count -= 1


@dataclass
class LoadShedder:
    """Responds 503 immediately while `limit` requests are in `inner`."""

    inner: Service
    limit: int
    in_flight: int = 0

    async def __call__(self, exchange: Exchange) -> None:
        if self.in_flight >= self.limit:
            exchange.send_response(503)
            return
        self.in_flight += 1
        await self.inner(exchange)
        self.in_flight -= 1


class Batcher:
    """Runs a batch when it is full or `max_wait` old, so latency falls as concurrency rises."""

    def __init__(self, batch_size: int, max_wait: float, batch_seconds: float) -> None:
        self.batch_size = batch_size
        self.max_wait = max_wait
        self.batch_seconds = batch_seconds
        self.pending_count = 0
        self.batch_started = asyncio.Event()

    def start_batch(self, batch_started: asyncio.Event) -> None:
        if not batch_started.is_set():
            batch_started.set()
            self.batch_started = asyncio.Event()
            self.pending_count = 0

    async def __call__(self, exchange: Exchange) -> None:
        batch_started = self.batch_started
        self.pending_count += 1
        if self.pending_count == self.batch_size:
            self.start_batch(batch_started)
        elif self.pending_count == 1:
            asyncio.get_running_loop().call_later(self.max_wait, self.start_batch, batch_started)
        await batch_started.wait()
        await asyncio.sleep(self.batch_seconds)
        exchange.send_response()


def add_pauses(inner: Service, pause_seconds: float, period_seconds: float) -> Service:
    """Stops `inner` at the end of each period, as a garbage collector does."""
    started_at = time.monotonic()

    async def handle_request(exchange: Exchange) -> None:
        remaining = -(time.monotonic() - started_at) % period_seconds
        if remaining < pause_seconds:
            await asyncio.sleep(remaining)
        await inner(exchange)

    return handle_request


def add_slowdown(inner: Service, delay_seconds: float, factor: float) -> Service:
    """Multiplies the cost of requests by `factor` after `delay_seconds`."""
    starts_at = time.monotonic() + delay_seconds

    def handle_request(exchange: Exchange) -> Awaitable[None]:
        is_slow = time.monotonic() >= starts_at
        return inner(replace(exchange, cost=exchange.cost * factor) if is_slow else exchange)

    return handle_request


def route_paths(default: Service, services_by_path: dict[str, Service]) -> Service:
    return lambda exchange: services_by_path.get(exchange.path, default)(exchange)


class Server:
    """Serves `service` on a loopback port. It can be stopped and started again."""

    def __init__(self, port: int, service: Service) -> None:
        self.port = port
        self.service = service
        self.writers: set[asyncio.StreamWriter] = set()

    async def start(self) -> None:
        self.listener = await asyncio.start_server(
            self.serve_connection, "127.0.0.1", self.port, backlog=4096
        )

    def stop(self) -> None:
        self.listener.close()
        for writer in self.writers:
            writer.close()

    async def serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.writers.add(writer)
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                words = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split()
                cost = float(words[words.index("x-cost:") + 1])
                await self.service(Exchange(words[1], cost, reader, writer))
        self.writers.discard(writer)
        writer.close()
