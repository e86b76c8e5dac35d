"""A service with a known capacity and an unbounded queue: `pool.py PORT WORKERS WORK_MS`."""

import asyncio
import contextlib
import heapq
import sys


async def main(port: int, worker_count: int, service_time_ms: int) -> None:
    loop = asyncio.get_running_loop()
    free_at = [0.0] * worker_count

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                # The completion time is scheduled in advance, so timer lag cannot lower capacity.
                completes_at = max(free_at[0], loop.time()) + service_time_ms / 1000
                heapq.heapreplace(free_at, completes_at)
                await asyncio.sleep(completes_at - loop.time())
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    await (
        await asyncio.start_server(serve_connection, "127.0.0.1", port, backlog=4096)
    ).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
