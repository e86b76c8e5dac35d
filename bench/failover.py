#!/usr/bin/env python3
"""Measures client errors and latency when endpoints fail: failover.py [PROXY...] [FAULT...]

Three endpoints respond in about 10 ms. Clients send 300 requests per second for 10 s, with a
timeout of 1 s. The fault starts after 1 s. All proxies use their default settings.
"""

import asyncio
import contextlib
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import rig

REQUESTS_PER_SECOND = 300
DURATION_SECONDS = 10
CLIENT_TIMEOUT_SECONDS = 1.0
SERVICE_TIME_SECONDS = 0.01
FAULT_START_SECONDS = 1.0
FAULTS = ["dies", "503", "hangs", "slow", "posts", "zone-dies", "zone-hangs"]
ZONE_RECOVERY_SECONDS = 6
ZONE_DURATION_SECONDS = 25


@dataclass
class Endpoint:
    port: int
    fault: str = ""
    # The arrival time and the request line of each request.
    requests: list[tuple[float, bytes]] = field(default_factory=list)
    connections: set[asyncio.StreamWriter] = field(default_factory=set)

    async def start(self) -> None:
        self.fault = ""
        self.server = await asyncio.start_server(self.serve_connection, "127.0.0.1", self.port)

    def stop(self) -> None:
        self.server.close()
        for connection in self.connections:
            connection.transport.abort()

    async def serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.connections.add(writer)
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while request_line := (await reader.readuntil(b"\r\n\r\n")).split(b"\r")[0]:
                self.requests.append((time.monotonic(), request_line))
                if self.fault == "hangs":
                    continue
                should_fail = self.fault == "503" or (
                    self.fault == "posts" and request_line.startswith(b"POST")
                )
                latency_factor = 0 if should_fail else 10 if self.fault == "slow" else 1
                await asyncio.sleep(
                    latency_factor * SERVICE_TIME_SECONDS * random.uniform(0.5, 1.5)
                )
                writer.write(
                    b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % (503 if should_fail else 200)
                )
        self.connections.discard(writer)
        writer.close()


async def send_request(port: int, request_line: str) -> float | None:
    """Returns the latency in seconds, or None if the request failed."""
    started_at = time.monotonic()
    with contextlib.suppress(OSError, TimeoutError):
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(
                    f"{request_line} HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n".encode()
                )
                if b" 200 " in await reader.readline():
                    return time.monotonic() - started_at
    return None


async def inject_fault(fault: str, endpoints: list[Endpoint]) -> None:
    is_zone = fault.startswith("zone-")
    fault_type = fault.removeprefix("zone-")
    affected_endpoints = endpoints[: 2 if is_zone else 1]
    await asyncio.sleep(FAULT_START_SECONDS)
    for endpoint in affected_endpoints:
        endpoint.fault = fault_type
        if fault_type == "dies":
            endpoint.stop()
    if is_zone:
        await asyncio.sleep(ZONE_RECOVERY_SECONDS - FAULT_START_SECONDS)
        for endpoint in affected_endpoints:
            endpoint.stop()
            await endpoint.start()


async def run_scenario(port: int, fault: str, endpoints: list[Endpoint]) -> str:
    for endpoint in endpoints:
        await endpoint.start()
    is_zone = fault.startswith("zone-")
    write_ratio = 0.2 if is_zone else 1 if fault == "posts" else 0
    started_at = time.monotonic()
    send_offset = 0.0
    sent: list[tuple[float, asyncio.Task[float | None]]] = []
    fault_task = asyncio.create_task(inject_fault(fault, endpoints))
    while (send_offset := send_offset + random.expovariate(REQUESTS_PER_SECOND)) < (
        ZONE_DURATION_SECONDS if is_zone else DURATION_SECONDS
    ):
        await asyncio.sleep(started_at + send_offset - time.monotonic())
        request_line = f"{'POST' if random.random() < write_ratio else 'GET'} /item/{len(sent)}"
        sent.append((send_offset, asyncio.create_task(send_request(port, request_line))))
    await fault_task
    results = [(timestamp, await task) for timestamp, task in sent]
    for endpoint in endpoints:
        endpoint.stop()

    latencies = sorted(latency for _, latency in results if latency is not None)
    summary = f"failed {1 - len(latencies) / len(results):6.2%}"
    summary += f"  p99 {latencies[int(len(latencies) * 0.99)] * 1000:4.0f} ms"
    if is_zone:
        # Failover is complete after the last 100 ms window in which over 5% of requests failed.
        windows = [
            [latency is None for timestamp, latency in results if int(timestamp * 10) == index]
            for index in range(60)
        ]
        last_failing_window = max(
            (index + 1 for index, failed in enumerate(windows) if sum(failed) > len(failed) / 20),
            default=0,
        )
        failback_seconds = (
            max(timestamp for timestamp, _ in endpoints[2].requests)
            - started_at
            - ZONE_RECOVERY_SECONDS
        )
        posts = [
            request_line
            for endpoint in endpoints
            for _, request_line in endpoint.requests
            if request_line.startswith(b"POST")
        ]
        failover_seconds = max(0, last_failing_window / 10 - FAULT_START_SECONDS)
        summary += f"  moved in {failover_seconds:.1f} s  all back in {failback_seconds:.1f} s"
        summary += f"  writes repeated {len(posts) - len(set(posts))}"
    return summary


def start_seawall(port: int, origins: list[int], has_zones: bool = False) -> rig.ProcessContext:
    route = '[[route]]\nupstream = "app"\n'
    if not has_zones:
        return rig.start_seawall(port, rig.format_upstream_config(origins) + route)
    pairs = zip(origins, "aab", strict=True)
    tables = ", ".join(
        f'{{ address = "127.0.0.1:{origin}", zone = "{zone}" }}' for origin, zone in pairs
    )
    return rig.start_seawall(port, f'zone = "a"\nupstream.app.endpoints = [{tables}]\n{route}')


PROXIES: dict[str, Callable[[int, list[int]], rig.ProcessContext]] = {
    "seawall": start_seawall,
    "nginx": rig.start_nginx,
    "haproxy": rig.start_haproxy,
    "nginx-least": lambda *ports: rig.start_nginx(*ports, balance="least_conn;"),
    "haproxy-least": lambda *ports: rig.start_haproxy(*ports, rules="  balance leastconn"),
}


def main() -> None:
    faults, proxies = rig.select_options(sys.argv[1:], FAULTS, list(PROXIES))
    for fault in faults:
        is_zone = fault.startswith("zone-")
        for name in ["seawall"] if is_zone else proxies:
            port, *origins = rig.find_free_ports(4)
            with (
                start_seawall(port, origins, has_zones=True)
                if is_zone
                else PROXIES[name](port, origins)
            ):
                result = asyncio.run(
                    run_scenario(port, fault, [Endpoint(origin) for origin in origins])
                )
            print(f"{fault:12}{name:15}{result}", flush=True)


if __name__ == "__main__":
    main()
