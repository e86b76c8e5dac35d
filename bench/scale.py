#!/usr/bin/env python3
"""Measures how costs scale with the config and the clients: scale.py [MEASUREMENT...]"""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable

import rig

ROUTE_CONFIG = '[[route]]\nupstream = "app"\n'
IDLE_CONNECTION_COUNT = 5000
IDLE_SECONDS = 2
DOWNLOAD_GIB = 10
CALLER_COUNTS = (100_000, 1_000_000, 10_000_000)


def measure_route_scaling() -> str:
    """The duration of commands and admin requests, by route count."""
    return "\n".join(measure_with_routes(route_count) for route_count in (10, 1000, 10_000))


def measure_with_routes(route_count: int) -> str:
    port, admin_port, origin_port = rig.find_free_ports(3)
    config = rig.format_upstream_config([origin_port]) + "".join(
        f'{ROUTE_CONFIG}path = "/p{index}"\n' for index in range(route_count)
    )
    start = time.monotonic()
    with rig.start_seawall(port, config, admin_port=admin_port) as gateway:
        durations_ms = {"start": 1000 * (time.monotonic() - start)}
        token = (gateway.directory / "state/admin-token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}"}

        def fetch_admin_path(path: str) -> None:
            urllib.request.urlopen(
                urllib.request.Request(f"http://127.0.0.1:{admin_port}{path}", headers=headers)
            ).read()

        def run_command(arguments: str) -> None:
            argv = [rig.build_binary("seawall"), *arguments.split()]
            subprocess.run(argv, cwd=gateway.directory, check=True, capture_output=True)

        def reload_config() -> None:
            before = (gateway.directory / "log").read_text().count("reloaded")
            os.kill(gateway.pid, signal.SIGHUP)
            while (gateway.directory / "log").read_text().count("reloaded") == before:
                time.sleep(0.001)

        durations_ms["reload"] = rig.measure_median_ms(reload_config)
        durations_ms["check"] = rig.measure_median_ms(lambda: run_command("check -c config"))
        durations_ms["explain"] = rig.measure_median_ms(
            lambda: run_command("explain -c config GET /p7")
        )
        durations_ms["ctl status"] = rig.measure_median_ms(
            lambda: run_command("ctl -c config status")
        )
        durations_ms["/metrics"] = rig.measure_median_ms(lambda: fetch_admin_path("/metrics"))
        before = gateway.read_cpu_ns()
        for _ in range(20):
            fetch_admin_path("/api/overview")
        dashboard_cpu = (gateway.read_cpu_ns() - before) / 20 / 1e9
    summary = "  ".join(
        f"{name} {duration_ms:.0f} ms" for name, duration_ms in durations_ms.items()
    )
    return f"{route_count:5} routes: {summary}  an open dashboard {dashboard_cpu:.2%} of a core"


def measure_idle_memory() -> str:
    """Resident memory without clients, and per idle keep-alive connection.

    The latter is sampled directly after each connection's one request, and after IDLE_SECONDS.
    """
    origin_port, *ports = rig.find_free_ports(4)
    proxies = {
        "seawall": rig.start_seawall(
            ports[0], rig.format_upstream_config([origin_port]) + ROUTE_CONFIG
        ),
        "nginx": rig.start_nginx(ports[1], [origin_port]),
        "haproxy": rig.start_haproxy(ports[2], [origin_port]),
    }
    lines = []
    for port, (name, process_context) in zip(ports, proxies.items(), strict=True):
        with (
            rig.start_origin(origin_port),
            process_context as proxy,
            contextlib.ExitStack() as clients,
        ):
            baseline_kib = proxy.read_resident_kib()
            for _ in range(IDLE_CONNECTION_COUNT):
                client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
                client.sendall(b"GET / HTTP/1.1\r\nHost: site\r\n\r\n")
                client.recv(4096)
            initial_kib = (proxy.read_resident_kib() - baseline_kib) / IDLE_CONNECTION_COUNT
            time.sleep(IDLE_SECONDS)
            final_kib = (proxy.read_resident_kib() - baseline_kib) / IDLE_CONNECTION_COUNT
        lines.append(
            f"{name:8} at rest {baseline_kib / 1024:4.1f} MiB"
            f"  each idle connection {initial_kib:4.1f} KiB,"
            f" and {final_kib:3.1f} KiB after {IDLE_SECONDS} s"
        )
    return "\n".join(lines)


def measure_size_scaling() -> str:
    """The ratio of CPU time per request when one part of the request is ten times as large."""
    head = "GET / HTTP/1.1\r\nHost: site\r\n"
    requests: dict[str, Callable[[int], str]] = {
        "path": lambda scale: head.replace("/", "/a%20b" * 100 * scale, 1) + "\r\n",
        "query": lambda scale: head.replace("/", "/?" + "token=b&" * 100 * scale, 1) + "\r\n",
        "fields": lambda scale: (
            head + "".join(f"X-Forwarded-{index}: a\r\n" for index in range(9 * scale)) + "\r\n"
        ),
        "cookies": lambda scale: f"{head}Cookie: {'a=b; ' * 100 * scale}\r\n\r\n",
        "options": lambda scale: f"{head}Connection: {'name, ' * 500 * scale}\r\n\r\n",
    }
    port, origin_port = rig.find_free_ports(2)
    upstream = rig.format_upstream_config([origin_port])
    config = f'access_log.path = "access"\n{upstream}{ROUTE_CONFIG}cache = {{}}\n'
    with rig.start_origin(origin_port), rig.start_seawall(port, config) as gateway:

        def measure_cpu_ns(request: str) -> int:
            before = gateway.read_cpu_ns()
            with socket.create_connection(("127.0.0.1", port)) as client:
                for _ in range(2000):
                    client.sendall(request.encode())
                    if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                        raise SystemExit(f"refused: {request[:80]}")
            return gateway.read_cpu_ns() - before

        ratios = (
            f"{name} {measure_cpu_ns(build(10)) / measure_cpu_ns(build(1)):.1f}x"
            for name, build in requests.items()
        )
        return "ten times the " + "  ".join(ratios)


def measure_download_memory() -> str:
    """Resident memory while the upstream sends faster than the client reads."""
    block = bytes(1 << 20)
    remaining_bytes = DOWNLOAD_GIB << 30
    port = rig.find_free_port()
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve_download() -> None:
            with listener.accept()[0] as gateway:
                gateway.recv(4096)
                gateway.sendall(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (DOWNLOAD_GIB << 30)
                )
                for _ in range(DOWNLOAD_GIB << 10):
                    gateway.sendall(block)

        threading.Thread(target=serve_download, daemon=True).start()
        with rig.start_seawall(
            port, rig.format_upstream_config([listener.getsockname()[1]]) + ROUTE_CONFIG
        ) as gateway:
            response = urllib.request.urlopen(f"http://127.0.0.1:{port}/")
            rss_mib = []
            while remaining_bytes > 0:
                remaining_bytes -= len(response.read(16 << 20)) or sys.exit(
                    "the download was truncated"
                )
                time.sleep(0.01)
                rss_mib.append(gateway.read_resident_kib() / 1024)
    return (
        f"a download of {DOWNLOAD_GIB} GiB:"
        f" from {min(rss_mib):.1f} to {max(rss_mib):.1f} MiB resident"
    )


def measure_caller_memory() -> str:
    """Resident memory after each tenfold of distinct client addresses and keys, under a queue."""
    port, origin_port = rig.find_free_ports(2)
    config = 'trusted_proxies = "127.0.0.1"\n' + rig.format_upstream_config([origin_port])
    script = """n = tonumber(os.getenv("FIRST_CALLER"))
      function request()
        n = n + 1
        local address = string.format("10.%d.%d.%d", n / 65536 % 256, n / 256 % 256, n % 256)
        return wrk.format(nil, nil, {["X-Forwarded-For"] = address, ["X-Api-Key"] = "key" .. n})
      end"""
    origin_command = [rig.build_binary("ends"), "origin", "100", str(origin_port)]
    caller_count = 0
    columns = []
    with (
        tempfile.NamedTemporaryFile("w") as script_file,
        rig.start_process(origin_command, origin_port, rig.LOAD_CORE),
        rig.start_seawall(port, config + "concurrency = 32\n" + ROUTE_CONFIG) as gateway,
    ):
        print(script, file=script_file, flush=True)
        command = ["taskset", "-c", rig.LOAD_CORE, "wrk", "-t1", "-c128", "-d2s"]
        for target_count in CALLER_COUNTS:
            while caller_count < target_count:
                report = subprocess.check_output(
                    [*command, "-s", script_file.name, f"http://127.0.0.1:{port}/"],
                    env=os.environ | {"FIRST_CALLER": str(caller_count)},
                    text=True,
                )
                caller_count += int(report.split(" requests in")[0].split()[-1])
            columns.append(f"{target_count:,} {gateway.read_resident_kib() / 1024:.1f} MiB")
    return "resident after distinct callers: " + "  ".join(columns)


def measure_latency() -> str:
    """The p99 latency at 20,000 requests per second, under half of the generator's maximum."""
    origin_port, *ports = rig.find_free_ports(4)
    with (
        rig.start_origin(origin_port),
        rig.start_seawall(ports[0], rig.format_upstream_config([origin_port]) + ROUTE_CONFIG),
        rig.start_nginx(ports[1], [origin_port]),
        rig.start_haproxy(ports[2], [origin_port]),
    ):

        def measure_p99_ms(port: int) -> float:
            load = [rig.build_binary("seawall"), "load", "-t1", "-c64", "-d1s", "-R20000", "--json"]
            report = subprocess.check_output(
                ["taskset", "-c", rig.LOAD_CORE, *load, f"http://127.0.0.1:{port}/"]
            )
            return float(json.loads(report)["latency_ms"]["p99"])

        rounds = [[measure_p99_ms(port) for port in (origin_port, *ports)] for _ in range(3)]
    medians = zip(("direct", "seawall", "nginx", "haproxy"), zip(*rounds, strict=True), strict=True)
    return "p99 at 20,000/s: " + "  ".join(
        f"{name} {statistics.median(samples):.2f} ms" for name, samples in medians
    )


def main() -> None:
    measurements = {
        "routes": measure_route_scaling,
        "memory": measure_idle_memory,
        "download": measure_download_memory,
        "callers": measure_caller_memory,
        "growth": measure_size_scaling,
        "latency": measure_latency,
    }
    for name in rig.select_options(sys.argv[1:], list(measurements))[0]:
        print(measurements[name](), flush=True)


if __name__ == "__main__":
    main()
