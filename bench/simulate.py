#!/usr/bin/env python3
"""Tabulates simulations: simulate.py [overloads | healthy | sessions | endpoints]

Each table comes from a test that prints its scores, run with more seeds than it has by default.
The tests' thresholds are set for their default seeds, so their exit status is ignored.
"""

import os
import re
import subprocess
import sys

import rig

# The constants of admission control were tuned on other seeds.
ADMISSION_SEEDS = "7000..7200"
SESSION_SEEDS = "7000..7040"
ENDPOINT_SEED_COUNT = "300"
# The median, the 5th percentile and the minimum, and then the worst seeds.
SCORES = r"\[ *([-\d.]+), +([-\d.]+), +([-\d.]+)\] \[[\d, ]+\] *"
ENDPOINT_TESTS = {
    "crashes: failed requests": "refusing_endpoint_fails_no_request",
    "returns 503: failed requests": "endpoint_that_responds_503",
    "hangs: failed requests": "hanging_endpoint_fails_at_most",
    "is ten times slower: its requests": "an_endpoint_ten_times_slower",
    "fails only writes: failed writes": "an_endpoint_that_fails_only_writes",
}


def find_scores(target: str, test_filter: str, seeds: str, pattern: str) -> list[tuple[str, ...]]:
    """Runs the tests that `test_filter` selects, and returns the groups of each match."""
    command = f"cargo test -q -p seawall-policy --test {target} {test_filter} -- --nocapture"
    result = subprocess.run(
        [*command.split(), "--test-threads=1"],
        cwd=rig.ROOT,
        env=os.environ | {"SEEDS": seeds},
        capture_output=True,
        text=True,
        check=False,
    )
    matches = [match.groups() for match in re.finditer(pattern, result.stdout)]
    if not matches:
        sys.exit(f"`{command}` printed no scores:\n{result.stderr}")
    return matches


def print_overloads() -> None:
    print(f"{'':17}{'median':>7}{'p5':>7}{'critical p5':>13}")
    pattern = rf"(\w[-\w ]*?) +goodput {SCORES}critical {SCORES}"
    for test_filter in ["random_overloads", "random_upstreams"]:
        for row in find_scores("admission", test_filter, ADMISSION_SEEDS, pattern):
            name, median, low, _, _, critical_low, _ = row
            print(f"{name:17}{median:>7}{low:>7}{critical_low:>13}")


def print_healthy() -> None:
    print(f"{'':13}{'runs below':>11}{'worst':>7}")
    pattern = rf"(\w[\w ]*?) +difference {SCORES}(\d+) runs"
    for row in find_scores("admission", "random_healthy", ADMISSION_SEEDS, pattern):
        name, _, _, worst, miss_count = row
        print(f"{name:13}{miss_count:>11}{worst:>7}")


def print_sessions() -> None:
    print(f"{'':16}{'gateways':>8}{'median':>8}{'p5':>7}")
    pattern = rf"(\w[\w ]*), fleet of (\d+) +completed {SCORES}"
    for row in find_scores("admission", "sessions_that_begin", SESSION_SEEDS, pattern):
        name, gateway_count, median, low, _ = row
        print(f"{name:16}{gateway_count:>8}{median:>8}{low:>7}")


def print_endpoints() -> None:
    print(f"{'one endpoint':35}{'median':>7}{'worst':>7}")
    for label, test_name in ENDPOINT_TESTS.items():
        pattern = r"median: ([\d.]+)%, worst: ([\d.]+)%"
        rows = find_scores("resilience", test_name, ENDPOINT_SEED_COUNT, pattern)
        median, worst = max(rows, key=lambda row: float(row[1]))
        print(f"{label:35}{median:>6}%{worst:>6}%")
    pattern = r"([A-Z]\w+)\S*, 3 per zone: failover after ([\d.]+) s"
    rows = find_scores("resilience", "traffic_leaves_a_failed_zone", ENDPOINT_SEED_COUNT, pattern)
    times = [f"{fault.lower()} {seconds} s" for fault, seconds in rows]
    print(f"traffic leaves a failed zone of three within: {', '.join(times)}")


TABLES = {
    "overloads": print_overloads,
    "healthy": print_healthy,
    "sessions": print_sessions,
    "endpoints": print_endpoints,
}


def main() -> None:
    [names] = rig.select_options(sys.argv[1:], list(TABLES))
    for name in names:
        TABLES[name]()


if __name__ == "__main__":
    main()
