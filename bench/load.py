#!/usr/bin/env python3
"""Benchmarks `load` and `capacity`: `load.py [speed] [pacing] [memory] [log] [knee]`."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import rig

ROUND_COUNT = 5
LONG_RUN_SECONDS = 120
LOG_BYTES = 10 * 2**30
# The worker count and the service time in milliseconds of each simulated service.
POOLS = [(1, 2), (8, 2), (2, 20), (64, 20), (4, 200), (400, 200)]
# The latency target, as a multiple of the service time.
LATENCY_TARGET_FACTOR = 10


@contextlib.contextmanager
def start_origin() -> Iterator[str]:
    port = rig.find_free_port()
    with rig.start_origin(port):
        yield f"http://127.0.0.1:{port}/"


def build_pinned_command(program: str, line: str) -> list[str]:
    return ["taskset", "-c", rig.PROXY_CORE, program, *line.split()]


def run_seawall(line: str) -> Any:
    return json.loads(
        subprocess.check_output(build_pinned_command(rig.build_binary("seawall"), f"{line} --json"))
    )


def run_wrk(line: str, pattern: str) -> float:
    text = subprocess.check_output(build_pinned_command("wrk", line), text=True)
    return float(re.findall(pattern, text)[0])


def measure_throughput() -> None:
    with start_origin() as url:
        for connections in (16, 128):
            line = f"-t1 -c{connections} -d2s {url}"
            rounds = [
                (run_seawall(f"load {line}")["rate"], run_wrk(line, r"Requests/sec:\s+(\S+)"))
                for _ in range(ROUND_COUNT)
            ]
            for name, rates in zip(("seawall", "wrk"), zip(*rounds, strict=True), strict=True):
                median_rate = statistics.median(rates)
                rate_range = f"{min(rates):,.0f}-{max(rates):,.0f}"
                print(f"-c{connections} {name}: {median_rate:,.0f} requests/s ({rate_range})")


def measure_pacing_overhead() -> None:
    """The difference includes the wake-up latency of two idle cores, so it is an overestimate."""
    with start_origin() as url:
        unpaced = run_seawall(f"load -t1 -c1 -d2s {url}")["latency_ms"]
        for rate in (100, 1000, 20_000):
            paced = run_seawall(f"load -t1 -c64 -d2s -R{rate} {url}")["latency_ms"]
            added = ", ".join(
                f"{key} {paced[key] - unpaced[key]:+.3f} ms" for key in ("p50", "p99")
            )
            print(f"pacing at {rate}/s adds: {added}")


def sample_memory(title: str, process: subprocess.Popen[bytes]) -> None:
    samples: list[int] = []
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        samples += map(int, re.findall(r"VmRSS:\s+(\d+)", status))
        time.sleep(0.25)
    assert process.stdout
    report = json.load(process.stdout)
    quarters = [
        samples[len(samples) * index // 4 : len(samples) * (index + 1) // 4] for index in range(4)
    ]
    peaks = " ".join(f"{max(quarter, default=0) / 1024:.1f}" for quarter in quarters)
    print(f"{title}: {report['requests']:,} requests; most MiB in each quarter: {peaks}")


def measure_memory() -> None:
    with start_origin() as url:
        for title, flags in [("closed loop", ""), ("growing backlog", "-R5M")]:
            line = f"load -t1 -c128 -d{LONG_RUN_SECONDS} {flags} --json {url}"
            command = build_pinned_command(rig.build_binary("seawall"), line)
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                sample_memory(title, process)


def write_log(pipe: IO[bytes]) -> None:
    written_bytes = 0
    second = 0
    user_agent = "Mozilla/5.0 " * 20
    with pipe:
        while written_bytes < LOG_BYTES:
            timestamp = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(second))
            request_line = f"GET /item/{second} HTTP/1.1"
            line = f'192.0.2.1 - - [{timestamp}] "{request_line}" 200 64 "-" "{user_agent}"\n'
            written_bytes += pipe.write(line.encode() * 500)
            second += 1


def measure_log_replay() -> None:
    """The log is streamed through a pipe, so that it needs no disk space."""
    with start_origin() as url:
        line = f"load -t1 -c128 --replay /dev/stdin --speed max --json {url}"
        command = build_pinned_command(rig.build_binary("seawall"), line)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            threading.Thread(target=write_log, args=[process.stdin], daemon=True).start()
            sample_memory(f"{LOG_BYTES / 2**30:.0f} GiB log", process)


def measure_knee_accuracy() -> None:
    for worker_count, service_time_ms in POOLS:
        port = rig.find_free_port()
        expected_knee = worker_count * 1000 / service_time_ms
        pool_command = [
            sys.executable,
            str(rig.ROOT / "bench/pool.py"),
            *map(str, (port, worker_count, service_time_ms)),
        ]
        with rig.start_process(pool_command, port, rig.LOAD_CORE):
            result = run_seawall(
                f"capacity -t1 --p99 {service_time_ms * LATENCY_TARGET_FACTOR}ms http://127.0.0.1:{port}/"
            )
        print(
            f"{worker_count} workers of {service_time_ms} ms:"
            f" knee {result['knee']:,.1f} of {expected_knee:,.0f}"
            f" ({result['knee'] / expected_knee - 1:+.1%}) in {result['seconds']:.0f} s"
        )


if __name__ == "__main__":
    measurements = {
        "speed": measure_throughput,
        "pacing": measure_pacing_overhead,
        "memory": measure_memory,
        "log": measure_log_replay,
        "knee": measure_knee_accuracy,
    }
    for name in rig.select_options(sys.argv[1:], list(measurements))[0]:
        measurements[name]()
