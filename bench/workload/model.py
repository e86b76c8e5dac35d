"""The definition of a workload, and the context of one run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from workload.clients import CallerFactory
from workload.services import Server, Service

WARMUP_SECONDS = 4

# Ratios by name. The ideal of each is 1.
Scores = dict[str, float]


class Run(CallerFactory):
    """One run of a workload through the proxy at `port`."""

    def __init__(self, port: int, origin_port: int) -> None:
        super().__init__(port)
        self.origin_port = origin_port

    async def start_service(self, service: Service) -> Server:
        server = Server(self.origin_port, service)
        await server.start()
        return server


@dataclass(frozen=True)
class Workload:
    measure: Callable[[Run], Awaitable[Scores]]
    # The service's true concurrency, which only the tuned peer is told. None if it is unlimited.
    concurrency: int | None = None
