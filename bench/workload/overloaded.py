"""Workloads that exceed the service's capacity, so the proxy must choose which requests to shed.

`goodput` is useful work over the capacity. `others` is the success ratio of the requests that did
not cause the overload. `completed` is finished sessions over the number that the capacity allows.
"""

import asyncio
import contextlib
import itertools
from statistics import fmean

from workload.clients import Phase
from workload.model import WARMUP_SECONDS, Run, Scores, Workload
from workload.services import (
    FixedLatency,
    LoadShedder,
    Service,
    TokenStream,
    WorkerPool,
    add_slowdown,
    route_paths,
)

# The load before an overload, as a ratio of the capacity.
WARMUP_LOAD = 0.6
# 400 paths without digits, like article slugs.
SLUG_PATHS = [f"/post-{a}{b}" for a, b in itertools.product("ghijklmnopqrstuvwxyz", repeat=2)]


async def measure_surge(
    run: Run,
    service: Service,
    capacity: float,
    timeout: float,
    load: float = 4,
    seconds: float = 12,
    warmup_seconds: float = WARMUP_SECONDS,
    paths: list[str] | None = None,
) -> Scores:
    """Sends `load` times `capacity`, which is in requests per second, for `seconds`."""
    await run.start_service(service)
    send_request = run.create_group(paths or ["/api"], timeout, caller_count=1000)
    _, results = await asyncio.gather(
        Phase(WARMUP_LOAD * capacity, 0, warmup_seconds).run_arrivals(send_request),
        Phase(load * capacity, warmup_seconds, warmup_seconds + seconds).run_arrivals(send_request),
    )
    return {"goodput": sum(results) / (capacity * seconds)}


async def measure_noisy_caller(run: Run, rate: float, cost: float, timeout: float) -> Scores:
    """Many callers use half of the capacity, and one more sends `rate` requests of `cost`."""
    capacity, seconds = 400, 12
    await run.start_service(WorkerPool(8, 0.02))
    send_ordinary = run.create_group(["/api"], timeout=0.5)
    send_noisy = run.create_group(["/api"], timeout, caller_count=1, costs=(cost,))
    _, others, noisy = await asyncio.gather(
        Phase(capacity / 2, 0, WARMUP_SECONDS).run_arrivals(send_ordinary),
        Phase(capacity / 2, WARMUP_SECONDS, WARMUP_SECONDS + seconds).run_arrivals(send_ordinary),
        Phase(rate, WARMUP_SECONDS, WARMUP_SECONDS + seconds).run_arrivals(send_noisy),
    )
    goodput = (sum(others) + cost * sum(noisy)) / (capacity * seconds)
    return {"others": fmean(others), "goodput": goodput}


async def measure_sessions(run: Run, step_sizes: list[int]) -> Scores:
    """A visitor sends each step's requests in parallel, and leaves at the first failure."""
    capacity, seconds = 400 / sum(step_sizes), 16
    await run.start_service(WorkerPool(8, 0.02))

    async def run_session(_: int) -> bool:
        with contextlib.closing(run.create_caller(timeout=1)) as caller:
            for size in step_sizes:
                if not all(await asyncio.gather(*map(caller.send_request, ["/api"] * size))):
                    return False
                await asyncio.sleep(0.1)
        return True

    _, results = await asyncio.gather(
        Phase(WARMUP_LOAD * capacity, 0, WARMUP_SECONDS).run_arrivals(run_session),
        Phase(4 * capacity, WARMUP_SECONDS, WARMUP_SECONDS + seconds).run_arrivals(run_session),
    )
    return {"completed": sum(results) / (capacity * seconds)}


async def measure_shared_pool(run: Run) -> Scores:
    """Two paths share a pool. One becomes 50 times slower, and would occupy every worker."""
    pool = WorkerPool(16, 0.02)
    await run.start_service(route_paths(pool, {"/reports": add_slowdown(pool, WARMUP_SECONDS, 50)}))
    send_fast = run.create_group(["/items"], timeout=1)
    _, others, _ = await asyncio.gather(
        Phase(100, 0, WARMUP_SECONDS).run_arrivals(send_fast),
        Phase(100, WARMUP_SECONDS, 22).run_arrivals(send_fast),
        Phase(40, 0, 22).run_arrivals(run.create_group(["/reports"], timeout=3)),
    )
    return {"others": fmean(others)}


async def measure_surge_and_polls(run: Run) -> Scores:
    """A surge on a pool, beside long polls that use no worker."""
    service = route_paths(WorkerPool(8, 0.04), {"/poll": FixedLatency(3)})
    scores, polls = await asyncio.gather(
        measure_surge(run, service, capacity=200, timeout=1, warmup_seconds=8),
        Phase(40, 0.1, 18).run_arrivals(run.create_group(["/poll"], timeout=5)),
    )
    return scores | {"polls": fmean(polls)}


async def measure_retry_storm(run: Run) -> Scores:
    """Callers make 4 attempts with no backoff. 80% load follows a 2 s spike at 400%."""
    await run.start_service(WorkerPool(8, 0.04))
    send_request = run.create_group(["/api"], timeout=0.5, caller_count=1000)

    async def send_with_retries(index: int) -> bool:
        for _ in range(4):
            if await send_request(index):
                return True
        return False

    phases = [Phase(160, 0, 4), Phase(800, 4, 6), Phase(160, 6, 16)]
    results = await asyncio.gather(*(phase.run_arrivals(send_with_retries) for phase in phases))
    return {"after_spike": fmean(results[-1])}


WORKLOADS = {
    "flood": Workload(lambda run: measure_noisy_caller(run, rate=1600, cost=1, timeout=0.5), 8),
    "expensive": Workload(lambda run: measure_noisy_caller(run, rate=40, cost=25, timeout=3), 8),
    "sessions": Workload(lambda run: measure_sessions(run, [1] * 6), 8),
    "page-loads": Workload(lambda run: measure_sessions(run, [1, 12]), 8),
    "token-stream": Workload(
        lambda run: measure_surge(
            run, TokenStream(32, 20, 0.05), capacity=32, timeout=3, load=5, seconds=20
        ),
        32,
    ),
    "early-head": Workload(
        lambda run: measure_surge(
            run, WorkerPool(8, 0.02, sends_head_first=True), capacity=400, timeout=0.5
        ),
        8,
    ),
    "self-shedding": Workload(
        lambda run: measure_surge(
            run, LoadShedder(FixedLatency(0.04), 16), capacity=400, timeout=0.5
        ),
        16,
    ),
    "slow-service": Workload(
        lambda run: measure_surge(
            run, WorkerPool(60, 3), capacity=20, timeout=9, load=5, seconds=30, warmup_seconds=9
        ),
        60,
    ),
    "many-paths": Workload(
        lambda run: measure_surge(
            run, WorkerPool(8, 0.04), capacity=200, timeout=1, paths=SLUG_PATHS
        ),
        8,
    ),
    "shared-pool": Workload(measure_shared_pool, 16),
    "surge-and-polls": Workload(measure_surge_and_polls, 8),
    "retry-storm": Workload(measure_retry_storm, 8),
}
