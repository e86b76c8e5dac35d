#!/usr/bin/env python3
"""Measures ordinary requests beside slow clients: slow_clients.py [CASE...] [PROXY...]

The service is gunicorn with four sync workers. Each slow client has its own loopback address. An
uploader declares 2 MiB and sends half of it, and a reader asks for 8 MiB. In `slow`, both then
transfer 100 bytes per second. In `stalled`, they stop. An ordinary request is on time within 1 s.
"""

import contextlib
import socket
import sys
import time
import urllib.request
from dataclasses import dataclass

import rig

SECONDS = 10
REQUEST_INTERVAL_SECONDS = 0.02
APP = """def application(environ, start_response):
    environ["wsgi.input"].read()
    body = bytes(8 << 20 if environ["PATH_INFO"] == "/download" else 100)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
"""


@dataclass
class Case:
    uploader_count: int
    reader_count: int
    bytes_per_tick: int


CASES = {"slow": Case(25, 25, 2), "stalled": Case(2500, 200, 0)}


def open_client(port: int, index: int, request: bytes) -> socket.socket:
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.bind((f"127.1.{index // 250}.{1 + index % 250}", 0))
    client.settimeout(0.2)
    with contextlib.suppress(OSError):
        client.connect(("127.0.0.1", port))
        client.sendall(request)
    client.setblocking(False)
    return client


def is_served(port: int) -> bool:
    try:
        return len(urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=1).read()) == 100
    except OSError:
        return False


def measure_case(case: Case, proxy_name: str) -> str:
    port, origin_port = rig.find_free_ports(2)
    # gunicorn imports the file that `start_process` names `config`.
    script = f"cp config app.py && exec gunicorn -w 4 -b 127.0.0.1:{origin_port} app:application"
    config = rig.format_upstream_config([origin_port]) + '[[route]]\nupstream = "app"\n'
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            rig.start_process(["sh", "-c", script], origin_port, rig.LOAD_CORE, APP)
        )
        proxy = stack.enter_context(
            rig.start_seawall(port, config)
            if proxy_name == "seawall"
            else rig.start_haproxy(port, [origin_port])
        )
        upload = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (2 << 20)
        download = b"GET /download HTTP/1.1\r\nHost: a\r\n\r\n"
        requests = [download] * case.reader_count + [upload + bytes(1 << 20)] * case.uploader_count
        clients = [
            stack.enter_context(open_client(port, index, request))
            for index, request in enumerate(requests)
        ]
        results = []
        peak_kib = 0
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            results.append(is_served(port))
            peak_kib = max(peak_kib, proxy.read_resident_kib())
            for index, client in enumerate(clients if case.bytes_per_tick else []):
                with contextlib.suppress(OSError):
                    if index < case.reader_count:
                        client.recv(case.bytes_per_tick)
                    else:
                        client.send(bytes(case.bytes_per_tick))
            time.sleep(REQUEST_INTERVAL_SECONDS)
    return f"on time {sum(results) / len(results):6.1%}  resident {peak_kib / 1024:.0f} MiB"


def main() -> None:
    cases, proxies = rig.select_options(sys.argv[1:], list(CASES), ["seawall", "haproxy"])
    for case in cases:
        for proxy in proxies:
            print(f"{case:9}{proxy:9}{measure_case(CASES[case], proxy)}", flush=True)


if __name__ == "__main__":
    main()
