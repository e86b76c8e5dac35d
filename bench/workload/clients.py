"""Open-loop HTTP/1.1 clients. Each caller has its own loopback address and connection pool."""

import asyncio
import ipaddress
import itertools
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from workload.services import END_MARKER

FIRST_CALLER_ADDRESS = ipaddress.IPv4Address("127.1.0.1")

# Runs one request or session, given its sequence number, and returns whether it succeeded.
Operation = Callable[[int], Awaitable[bool]]
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def read_response(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    """Returns the head, in lower case, and the body."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    headers = dict(line.partition(b": ")[::2] for line in head.split(b"\r\n")[1:])
    if headers.get(b"transfer-encoding") != b"chunked":
        return head, await reader.readexactly(int(headers.get(b"content-length", 0)))
    body = bytearray()
    while True:
        size = int(await reader.readuntil(b"\r\n"), 16)
        body += (await reader.readexactly(size + 2))[:size]
        if size == 0:
            return head, bytes(body)


class Caller:
    def __init__(self, port: int, index: int, timeout: float) -> None:
        self.port = port
        self.address = str(FIRST_CALLER_ADDRESS + index)
        self.timeout = timeout
        self.idle_connections: list[Connection] = []

    async def send_request(self, path: str, cost: float = 1, headers: str = "") -> bool:
        """Returns whether the service's complete 200 response arrived within the timeout."""
        request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nX-Cost: {cost}\r\n{headers}\r\n"
        writer = None
        try:
            async with asyncio.timeout(self.timeout):
                reader, writer = await self.acquire_connection()
                writer.write(request.encode())
                head, body = await read_response(reader)
        except (OSError, EOFError, TimeoutError):
            if writer:
                writer.close()
            return False
        if b"connection: close" in head:
            writer.close()
        else:
            self.idle_connections.append((reader, writer))
        return head.startswith(b"http/1.1 200") and body.endswith(END_MARKER)

    async def acquire_connection(self) -> Connection:
        while self.idle_connections:
            reader, writer = self.idle_connections.pop()
            if not reader.at_eof():
                return reader, writer
            writer.close()
        return await asyncio.open_connection("127.0.0.1", self.port, local_addr=(self.address, 0))

    def close(self) -> None:
        for _, writer in self.idle_connections:
            writer.close()
        self.idle_connections.clear()


@dataclass(frozen=True)
class Phase:
    """Poisson arrivals at `rate` per second, from `start` to `end` seconds into the run."""

    rate: float
    start: float
    end: float

    async def run_arrivals(self, operation: Operation) -> list[bool]:
        loop = asyncio.get_running_loop()
        started_at = loop.time()
        rng = random.Random(repr(self))
        tasks: list[asyncio.Future[bool]] = []
        offset = self.start + rng.expovariate(self.rate)
        while offset < self.end:
            if (delay := started_at + offset - loop.time()) > 0:
                await asyncio.sleep(delay)
            tasks.append(asyncio.ensure_future(operation(len(tasks))))
            offset += rng.expovariate(self.rate)
        return await asyncio.gather(*tasks)


class CallerFactory:
    """Creates the callers of one run, each with a distinct address."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.indices = itertools.count()

    def create_caller(self, timeout: float) -> Caller:
        return Caller(self.port, next(self.indices), timeout)

    def create_group(
        self,
        paths: list[str],
        timeout: float,
        caller_count: int = 100,
        headers: str = "",
        costs: tuple[float, ...] = (1,),
    ) -> Operation:
        """Returns an operation that takes callers in turn, and a path and a cost at random."""
        callers = itertools.cycle([self.create_caller(timeout) for _ in range(caller_count)])
        rng = random.Random(1)
        return lambda _: next(callers).send_request(rng.choice(paths), rng.choice(costs), headers)
