"""A server for grpc.health.v1: grpc_health_server.py HOST:PORT DIRECTORY

The file `status.SERVICE` in DIRECTORY holds the number of that service's ServingStatus.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def check_health(request, context):
    # A HealthCheckRequest is a tag, a length and the name of the service.
    status_file = Path(sys.argv[2], f"status.{request[2:].decode()}")
    if not status_file.exists():
        context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
    return bytes([0x08, int(status_file.read_text())])


methods = {"Check": grpc.unary_unary_rpc_method_handler(check_health)}
handler = grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
server = grpc.server(ThreadPoolExecutor(2), handlers=[handler])
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
