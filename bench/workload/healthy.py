"""Workloads whose scored requests need no protection, so a pass-through proxy scores 100%.

`on_time` is the ratio of those requests that succeed within their timeout.
"""

import asyncio
from statistics import fmean

from workload.clients import Operation, Phase
from workload.model import WARMUP_SECONDS, Run, Scores, Workload
from workload.services import (
    Batcher,
    Exchange,
    FixedLatency,
    Service,
    WorkerPool,
    add_pauses,
    add_slowdown,
    route_paths,
)

END_SECONDS = 20
ORDINARY_PATH = "/api/v1/items"


async def measure_beside(
    run: Run,
    service: Service,
    paths: list[str],
    phase: Phase,
    timeout: float,
    caller_count: int = 100,
    headers: str = "",
    is_scored: bool = False,
) -> Scores:
    """Scores 50 requests per second of 10 ms each, beside requests to `paths` on `service`."""
    await run.start_service(route_paths(FixedLatency(0.01), dict.fromkeys(paths, service)))
    send_ordinary = run.create_group([ORDINARY_PATH], timeout=0.31)
    _, ordinary, unusual = await asyncio.gather(
        Phase(50, 0, WARMUP_SECONDS).run_arrivals(send_ordinary),
        Phase(50, WARMUP_SECONDS, END_SECONDS).run_arrivals(send_ordinary),
        phase.run_arrivals(run.create_group(paths, timeout, caller_count, headers)),
    )
    return {"on_time": fmean(ordinary)} | ({"polls": fmean(unusual)} if is_scored else {})


async def measure_change(
    run: Run,
    service: Service,
    phase: Phase,
    timeout: float,
    initial_rate: float | None = None,
    initial_costs: tuple[float, ...] = (1,),
    costs: tuple[float, ...] = (1,),
) -> Scores:
    """Scores `phase`, which follows traffic at `initial_rate` with `initial_costs`."""
    await run.start_service(service)
    _, results = await asyncio.gather(
        Phase(initial_rate or phase.rate, 0, phase.start).run_arrivals(
            run.create_group([ORDINARY_PATH], timeout, costs=initial_costs)
        ),
        phase.run_arrivals(run.create_group([ORDINARY_PATH], timeout, costs=costs)),
    )
    return {"on_time": fmean(results)}


async def measure_bursts(send_steady: Operation, send_burst: Operation, burst_size: int) -> Scores:
    """Scores 10 requests per second, and `burst_size` simultaneous requests every 6 s."""

    async def run_burst(delay: float) -> list[bool]:
        await asyncio.sleep(delay)
        return await asyncio.gather(*map(send_burst, range(burst_size)))

    groups = await asyncio.gather(
        Phase(10, 0, END_SECONDS).run_arrivals(send_steady),
        *map(run_burst, range(6, END_SECONDS, 6)),
    )
    return {"on_time": fmean(result for group in groups for result in group)}


async def measure_periodic_burst(run: Run) -> Scores:
    await run.start_service(route_paths(FixedLatency(0.02), {"/sync": FixedLatency(0.5)}))
    send_sync = run.create_group(["/sync"], timeout=0.9)
    return await measure_bursts(run.create_group([ORDINARY_PATH], timeout=0.9), send_sync, 100)


async def measure_reentrant(run: Run) -> Scores:
    """Each page sends two requests through the same proxy."""
    send_data = run.create_group(["/data"], timeout=10, caller_count=1)

    async def render_page(exchange: Exchange) -> None:
        await asyncio.sleep(0.02)
        exchange.send_response(200 if all(await asyncio.gather(*map(send_data, (0, 1)))) else 500)

    await run.start_service(route_paths(FixedLatency(0.02), {"/page": render_page}))
    send_page = run.create_group(["/page"], timeout=0.5)
    return await measure_bursts(send_page, send_page, 30)


async def measure_restart(run: Run) -> Scores:
    """The only endpoint is down for 14 s. Scoring starts 1 s after it listens again."""
    server = await run.start_service(FixedLatency(0.01))
    send_request = run.create_group([ORDINARY_PATH], timeout=0.31)

    async def restart_server() -> None:
        await asyncio.sleep(2)
        server.stop()
        await asyncio.sleep(14)
        await server.start()

    _, _, results = await asyncio.gather(
        restart_server(),
        Phase(50, 0, 17).run_arrivals(send_request),
        Phase(50, 17, 25).run_arrivals(send_request),
    )
    return {"on_time": fmean(results)}


def build_phase(rate: float) -> Phase:
    return Phase(rate, WARMUP_SECONDS, END_SECONDS)


WORKLOADS = {
    "long-polls": Workload(
        lambda run: measure_beside(
            run, FixedLatency(5), ["/poll"], build_phase(40), 5.5, is_scored=True
        )
    ),
    # 800 pollers reconnect within 2 s.
    "poll-reconnect": Workload(
        lambda run: measure_beside(
            run, FixedLatency(12), ["/poll"], Phase(400, 4, 6), 13, 800, is_scored=True
        )
    ),
    "hanging-path": Workload(
        lambda run: measure_beside(run, FixedLatency(100), ["/export"], build_phase(10), 5)
    ),
    # One path has its own 4 workers, which slow from 20 ms to 1 s.
    "slow-dependency": Workload(
        lambda run: measure_beside(
            run,
            add_slowdown(WorkerPool(4, 0.02), WARMUP_SECONDS, 50),
            ["/reports"],
            Phase(30, 0, END_SECONDS),
            timeout=3,
        )
    ),
    "failing-path": Workload(
        lambda run: measure_beside(
            run, FixedLatency(0.005, 500), ["/api/v1/broken"], build_phase(80), 1, caller_count=2
        )
    ),
    "failing-paths": Workload(
        lambda run: measure_beside(
            run, FixedLatency(0.005, 500), ["/feed", "/search"], build_phase(80), timeout=1
        )
    ),
    # One caller's deadline is shorter than the service's latency.
    "short-deadline": Workload(
        lambda run: measure_beside(
            run,
            FixedLatency(0.3),
            ["/search"],
            build_phase(100),
            timeout=1,
            caller_count=1,
            headers="X-Request-Timeout-Ms: 50\r\n",
        )
    ),
    "periodic-burst": Workload(measure_periodic_burst),
    "reentrant": Workload(measure_reentrant),
    # A cache hit takes 3 ms and a miss 400 ms. Misses rise from 2% to 50%.
    "cache-flush": Workload(
        lambda run: measure_change(
            run,
            FixedLatency(0.001),
            Phase(100, 6, END_SECONDS),
            timeout=0.7,
            initial_costs=(3,) * 49 + (400,),
            costs=(3, 400),
        )
    ),
    "micro-batching": Workload(
        lambda run: measure_change(
            run, Batcher(32, 0.3, 0.05), Phase(150, 8, END_SECONDS), 0.65, initial_rate=5
        )
    ),
    # A pause of 0.8 s in every 4 s, at half load.
    "gc-pauses": Workload(
        lambda run: measure_change(
            run, add_pauses(WorkerPool(16, 0.04), 0.8, 4), Phase(200, 2, END_SECONDS), 1.2
        )
    ),
    "restart": Workload(measure_restart),
}
