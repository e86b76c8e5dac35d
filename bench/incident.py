#!/usr/bin/env python3
"""Times the operations that matter during an incident: incident.py [MEASUREMENT...]"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable

import rig

ROUTE_CONFIG = '[[route]]\nname = "web"\nupstream = "app"\n'


def get_status(port: int, path: str = "/") -> int:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
            return int(response.status)
    except urllib.error.HTTPError as error:
        return error.code


def measure_seconds_until(condition: Callable[[], bool]) -> float:
    start = time.monotonic()
    while not condition():
        if time.monotonic() > start + 60:
            raise SystemExit("the condition was not met within 60 s")
        time.sleep(0.005)
    return time.monotonic() - start


def measure_deferred_writes() -> str:
    """The throughput of 200-byte deferred writes from 64 clients, and the disk's fsync rate."""
    port, origin_port = rig.find_free_ports(2)
    with rig.start_seawall(
        port, f'{rig.format_upstream_config([origin_port])}{ROUTE_CONFIG}fallback = "defer"'
    ) as gateway:
        with (gateway.directory / "probe").open("wb", buffering=0) as file:
            start = time.monotonic()
            for _ in range(500):
                file.write(bytes(4096))
                os.fdatasync(file.fileno())
            syncs_per_second = 500 / (time.monotonic() - start)
        script = gateway.directory / "post.lua"
        script.write_text('wrk.method = "POST" wrk.body = string.rep("x", 200)')
        wrk = ["wrk", "-t1", "-c64", "-d5s", "-s", str(script), f"http://127.0.0.1:{port}/"]
        report = subprocess.check_output(["taskset", "-c", rig.LOAD_CORE, *wrk], text=True)
    if "Non-2xx" in report:
        raise SystemExit(f"writes were refused: {report}")
    rate = float(re.findall(r"Requests/sec: *(.*)", report)[0])
    return f"{rate:.0f} writes/s; the disk syncs {syncs_per_second:.0f}/s"


def measure_override_propagation() -> str:
    """The time from a `ctl` command to one of three gateways until all three apply it."""
    origin_port, redis_port, *ports = rig.find_free_ports(8)
    admin_ports = ports[3:]
    ports = ports[:3]
    config = f'redis.url = "redis://127.0.0.1:{redis_port}"\n{rig.format_upstream_config([origin_port])}{ROUTE_CONFIG}'
    with contextlib.ExitStack() as stack:
        for process in rig.start_origin(origin_port), rig.start_redis(redis_port):
            stack.enter_context(process)
        gateways = [
            stack.enter_context(rig.start_seawall(port, config, admin_port=admin_port))
            for port, admin_port in zip(ports, admin_ports, strict=True)
        ]

        def measure_command(verb: str, expected_status: int) -> float:
            start = time.monotonic()
            ctl = [rig.build_binary("seawall"), "ctl", "-c", "config", verb, "web"]
            subprocess.run(ctl, cwd=gateways[0].directory, check=True, capture_output=True)
            measure_seconds_until(
                lambda: all(get_status(port) == expected_status for port in ports)
            )
            return time.monotonic() - start

        durations = [measure_command(*step) for step in [("degrade", 503), ("restore", 200)] * 10]
    return f"at most {max(durations):.2f} s in {len(durations)} changes"


def measure_cpu_degradation() -> str:
    """The time to degrade routes when all cores are saturated, and to restore them afterwards."""
    port, origin_port = rig.find_free_ports(2)
    routes = "".join(
        f'[[route]]\npath = "/{priority}"\npriority = "{priority}"\nupstream = "app"\n'
        for priority in ("low", "normal", "critical")
    )
    with (
        rig.start_origin(origin_port),
        rig.start_seawall(
            port, f'pressure.cpu = "host"\n{rig.format_upstream_config([origin_port])}{routes}'
        ),
    ):

        def wait_for_status(path: str, expected_status: int) -> float:
            def has_expected_status() -> bool:
                if get_status(port, "/critical") != 200:
                    raise SystemExit("a critical route was degraded")
                return get_status(port, path) == expected_status

            return measure_seconds_until(has_expected_status)

        with contextlib.ExitStack() as stack:
            for _ in range(os.cpu_count() or 1):
                busy_loop = stack.enter_context(
                    subprocess.Popen(["sh", "-c", "while :; do :; done"])
                )
                stack.callback(busy_loop.kill)
            low_seconds = wait_for_status("/low", 503)
            normal_seconds = wait_for_status("/normal", 503)
        restore_seconds = wait_for_status("/normal", 200) + wait_for_status("/low", 200)
    return (
        f"low off after {low_seconds:.1f} s, normal {normal_seconds:.1f} s later,"
        f" both back after {restore_seconds:.1f} s"
    )


def send_redis_command(port: int, command: str) -> bytes:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"{command}\r\n".encode())
        return connection.recv(4096)
    return b""


def format_dependency_config(port: int, nodes: list[int]) -> str:
    urls = [f"redis://127.0.0.1:{node}" for node in nodes]
    return f'[dependency.store]\nnodes = {urls}\nprimary = "127.0.0.1:{port}"\n'


def measure_replica_promotion() -> str:
    """The time from the promotion of a Redis replica until a write succeeds through the proxy."""
    http_port, port, primary, replica = rig.find_free_ports(4)
    with rig.start_redis(replica), contextlib.ExitStack() as stack:
        with rig.start_redis(primary):
            send_redis_command(replica, f"REPLICAOF 127.0.0.1 {primary}")
            stack.enter_context(
                rig.start_seawall(http_port, format_dependency_config(port, [primary, replica]))
            )
            measure_seconds_until(lambda: send_redis_command(port, "SET a 1") == b"+OK\r\n")
        send_redis_command(replica, "REPLICAOF NO ONE")
        seconds = measure_seconds_until(
            lambda: send_redis_command(port, "SET a 2").startswith(b"+OK")
        )
        return f"{seconds:.2f} s"


def measure_tcp_proxy() -> str:
    """The CPU time per redis-benchmark command through the TCP proxy."""
    http_port, seawall_port, haproxy_port, node = rig.find_free_ports(4)
    with (
        rig.start_redis(node, rig.LOAD_CORE),
        rig.start_seawall(http_port, format_dependency_config(seawall_port, [node])) as seawall,
        rig.start_haproxy(haproxy_port, [node], rules="  mode tcp") as haproxy,
    ):
        costs: dict[int, list[float]] = {seawall_port: [], haproxy_port: []}
        for proxy_port, proxy in [(seawall_port, seawall), (haproxy_port, haproxy)] * 9:
            cpu_before_ns = proxy.read_cpu_ns()
            client = ["redis-benchmark", "-p", str(proxy_port), "-t", "set,get", "-n", "25000"]
            subprocess.run(
                ["taskset", "-c", rig.LOAD_CORE, *client], check=True, capture_output=True
            )
            costs[proxy_port].append((proxy.read_cpu_ns() - cpu_before_ns) / 50_000 / 1000)
    seawall_us = sorted(costs[seawall_port])[4]
    haproxy_us = sorted(costs[haproxy_port])[4]
    return f"seawall {seawall_us:.1f} us   haproxy {haproxy_us:.1f} us"


def main() -> None:
    measurements = {
        "defer": measure_deferred_writes,
        "switch": measure_override_propagation,
        "pressure": measure_cpu_degradation,
        "promotion": measure_replica_promotion,
        "port": measure_tcp_proxy,
    }
    for name in rig.select_options(sys.argv[1:], list(measurements))[0]:
        print(f"{name:14}{measurements[name]()}", flush=True)


if __name__ == "__main__":
    main()
