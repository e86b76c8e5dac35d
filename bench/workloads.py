#!/usr/bin/env python3
"""Realistic callers and services: workloads.py [PROXY...] [healthy | overloaded | WORKLOAD...]

Open-loop clients reach a simulated service through each proxy. The ideal of every score is 100%.
Seawall has its default settings, nginx passes every request through, and Envoy runs its adaptive
concurrency filter. HAProxy has a connection limit of 1.5 times the service's true concurrency.
A peer that is not installed is skipped. NGINX_BIN, HAPROXY_BIN and ENVOY_BIN select the binaries.
Two rows run at a time, since the clients and the service mostly wait.
"""

import asyncio
import gc
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import rig
from workload import healthy, overloaded
from workload.model import Run, Scores, Workload

GROUPS = {"healthy": healthy.WORKLOADS, "overloaded": overloaded.WORKLOADS}
WORKLOADS = healthy.WORKLOADS | overloaded.WORKLOADS
PEER_PROGRAMS = {"nginx": "nginx", "haproxy-tuned": "haproxy", "envoy-adaptive": "envoy"}
PROCESS_COUNT = 2
# Two of these at a time would saturate the core of the clients.
EXCLUSIVE_WORKLOADS = {"flood"}


def start_proxy(proxy: str, port: int, origin_port: int, workload: Workload) -> rig.ProcessContext:
    match proxy:
        case "seawall":
            route = '[[route]]\nupstream = "app"\n'
            return rig.start_seawall(port, rig.format_upstream_config([origin_port]) + route)
        case "nginx":
            return rig.start_nginx(port, [origin_port], http="proxy_buffering off;")
        case "haproxy-tuned":
            limit = f"maxconn {workload.concurrency * 3 // 2}" if workload.concurrency else ""
            return rig.start_haproxy(
                port, [origin_port], rules="  timeout queue 100ms", server=limit
            )
        case _:
            return rig.start_adaptive_envoy(port, origin_port)


def measure_row(row: tuple[str, str]) -> str:
    name, proxy = row
    workload = WORKLOADS[name]
    port, origin_port = rig.find_free_ports(2)

    async def run_workload() -> Scores:
        return await workload.measure(Run(port, origin_port))

    with start_proxy(proxy, port, origin_port, workload):
        scores = asyncio.run(run_workload())
    gc.collect()
    text = "  ".join(f"{label} {ratio:6.1%}" for label, ratio in scores.items())
    return f"{name:17}{proxy:16}{text}"


def main() -> None:
    proxies, selected = rig.select_options(
        sys.argv[1:], ["seawall", *PEER_PROGRAMS], [*GROUPS, *WORKLOADS]
    )
    names = dict.fromkeys(name for option in selected for name in GROUPS.get(option, [option]))
    for proxy, program in PEER_PROGRAMS.items():
        if proxy in proxies and not shutil.which(rig.get_peer_binary(program)):
            print(f"skipping {proxy}: {program} is not installed", file=sys.stderr)
            proxies.remove(proxy)
    if "seawall" in proxies:
        rig.build_binary("seawall")
    os.sched_setaffinity(0, {int(rig.LOAD_CORE)})
    # A collection during a run would pause the clients and the service together.
    gc.disable()
    with ProcessPoolExecutor(PROCESS_COUNT, multiprocessing.get_context("fork")) as pool:
        for name in names:
            rows = [(name, proxy) for proxy in proxies]
            is_exclusive = name in EXCLUSIVE_WORKLOADS
            for line in map(measure_row, rows) if is_exclusive else pool.map(measure_row, rows):
                print(line, flush=True)


if __name__ == "__main__":
    main()
