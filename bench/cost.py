#!/usr/bin/env python3
"""Compares CPU time per request with other proxies: cost.py [JOB...] [PROXY...]

All proxies keep running and are loaded in interleaved one-second rounds, so that noise affects them
equally. Costs include Redis's CPU time. The result of another proxy is the median ratio of its cost
to Seawall's in the same round. `floor` relays bytes without parsing, so its cost is the kernel's.
`ROUNDS` sets the number of rounds.
"""

import contextlib
import json
import os
import random
import re
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Literal

import rig

# A peer may fail a few requests of a round with 10,000 clients, which does not change its cost.
MAX_PEER_ERROR_COUNT = 30
ROUND_COUNT = int(os.environ.get("ROUNDS", "5"))
# The level whose output for `generate_catalogue` is nearest in size to Seawall's.
NGINX_GZIP_LEVEL = 4
ProxyFactory = Callable[[int, list[int]], rig.ProcessContext]
ROUTE_CONFIG = '[[route]]\nupstream = "app"\n'
REDIS_PORT = rig.find_free_port()
REDIS_CONFIG = f'redis.url = "redis://127.0.0.1:{REDIS_PORT}"\n'
PATHS = [f"/api/v1/thing{number}" for number in range(1000)]
BROWSER_HEADER_FLAGS = [
    f"-H{header}"
    for header in (
        "Connection: keep-alive",
        "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0 Safari/537.36",
        "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8",
        "Accept-Encoding: gzip, deflate, br, zstd",
        "Accept-Language: en-GB,en;q=0.9",
        "Referer: https://shop.example/search?q=boots",
        "Sec-Fetch-Dest: document",
        "Sec-Fetch-Mode: navigate",
        "Sec-Fetch-Site: same-origin",
        f"Cookie: theme=dark; session={'s' * 200}",
    )
]


def make_seawall_factory(
    global_config: str = "", routes: str = ROUTE_CONFIG, tls: bool = False
) -> ProxyFactory:
    return lambda port, origin_ports: rig.start_seawall(
        port, global_config + rig.format_upstream_config(origin_ports) + routes, tls=tls
    )


def start_relay(port: int, origin_ports: list[int]) -> rig.ProcessContext:
    command = [rig.build_binary("ends"), "relay", str(port), str(origin_ports[0])]
    return rig.start_process(command, port, rig.PROXY_CORE)


DEFAULT_PROXIES: dict[str, ProxyFactory] = {
    "seawall": make_seawall_factory(),
    "nginx": rig.start_nginx,
    "haproxy": rig.start_haproxy,
}


@dataclass
class Job:
    proxies: dict[str, ProxyFactory]
    client_command: list[str] = field(default_factory=lambda: ["wrk", "-t1", "-c128", "-d1s"])
    url: str = "http://127.0.0.1:{port}/"
    body_bytes: int = 1024
    endpoint_count: int = 1
    expects_refusals: bool = False
    warm_up_flags: list[str] = field(default_factory=list)
    origin_protocol: Literal["http1", "http2", "websocket", "upload"] = "http1"
    body_file: Path | None = None


def build_protocol_jobs(directory: Path) -> dict[str, Job]:
    pem = directory / "site.pem"
    openssl_command = (
        "openssl req -x509 -nodes -subj /CN=site -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    )
    subprocess.run(
        [*openssl_command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    certificate = f"ssl_certificate {pem}; ssl_certificate_key {pem}; ssl_protocols TLSv1.3;"
    # A map is HAProxy's fast way to choose among many paths.
    (directory / "paths").write_text("".join(f"{path}/ front\n" for path in PATHS))
    locations = "".join(f"location {path}/ {{ proxy_pass http://origin; }}" for path in PATHS)
    tls_proxies: dict[str, ProxyFactory] = {
        "seawall": make_seawall_factory(
            f"certificate = [{{cert='{pem}', key='{pem}'}}]\n", tls=True
        ),
        "nginx": lambda *ports: rig.start_nginx(*ports, listen="ssl", http=certificate),
        "haproxy": lambda *ports: rig.start_haproxy(*ports, bind=f"ssl crt {pem}"),
    }
    nginx_websocket_location = """location / { proxy_pass http://origin;
      proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; }"""
    return {
        "forward": Job({**DEFAULT_PROXIES, "floor": start_relay}),
        "tls": Job(tls_proxies, url="https://127.0.0.1:{port}/"),
        # h2load resumes no session.
        "tls-handshake": Job(
            tls_proxies,
            client_command=["h2load", "--h1", "-c800", "-n800", "--groups=X25519"],
            url="https://127.0.0.1:{port}/",
        ),
        "http2": Job(
            {**DEFAULT_PROXIES, "nginx": lambda *ports: rig.start_nginx(*ports, listen="http2")},
            client_command=["h2load", "-c16", "-m8", "-D1"],
        ),
        "http2-origin": Job(
            {
                "seawall": make_seawall_factory(routes=f'protocol = "http2"\n{ROUTE_CONFIG}'),
                "nginx": lambda *ports: rig.start_nginx(
                    *ports, server="location / { proxy_pass http://origin; proxy_http_version 2; }"
                ),
                "haproxy": lambda *ports: rig.start_haproxy(*ports, server="proto h2"),
            },
            origin_protocol="http2",
        ),
        "websocket": Job(
            {
                **DEFAULT_PROXIES,
                "nginx": lambda *ports: rig.start_nginx(*ports, server=nginx_websocket_location),
            },
            client_command=[rig.build_binary("ends"), "websocket-client"],
            url="{port}",
            origin_protocol="websocket",
        ),
        "connect": Job(
            DEFAULT_PROXIES,
            client_command=["wrk", "-t1", "-c128", "-d1s", "-H", "Connection: close"],
        ),
        "large": Job(
            DEFAULT_PROXIES, client_command=["wrk", "-t1", "-c16", "-d1s"], body_bytes=1 << 20
        ),
        "huge": Job(
            DEFAULT_PROXIES, client_command=["wrk", "-t1", "-c2", "-d1s"], body_bytes=100 << 20
        ),
        "small": Job(DEFAULT_PROXIES, body_bytes=100),
        "one-client": Job(DEFAULT_PROXIES, client_command=["wrk", "-t1", "-c1", "-d1s"]),
        "browser": Job(
            DEFAULT_PROXIES, client_command=["wrk", "-t1", "-c128", "-d1s", *BROWSER_HEADER_FLAGS]
        ),
        # nginx drops some of these connections at a limit of 20,000 file descriptors.
        "10000-clients": Job(
            {
                "seawall": make_seawall_factory("clients.max_connections = 10100\n"),
                "haproxy": rig.start_haproxy,
            },
            client_command=["wrk", "-t1", "-c10000", "-d4s", "--timeout", "9s"],
        ),
        "two-workers": Job(
            {
                "seawall": lambda port, origin_ports: rig.start_seawall(
                    port, rig.format_upstream_config(origin_ports) + ROUTE_CONFIG, 2
                ),
                "haproxy": lambda *ports: rig.start_haproxy(*ports, threads=2),
            }
        ),
        "log": Job(
            {
                "seawall": make_seawall_factory('access_log.path = "access"\n'),
                "nginx": lambda *ports: rig.start_nginx(
                    *ports,
                    server=f"access_log @/access combined buffer=64k; {rig.NGINX_PROXY_LOCATION}",
                ),
                "haproxy": lambda *ports: rig.start_haproxy(
                    *ports, rules="  option httplog\n  log stdout local0"
                ),
            }
        ),
        "tracing": Job(
            {
                "seawall": lambda port, origin_ports: make_seawall_factory(
                    f'tracing.otlp_endpoint = "http://127.0.0.1:{origin_ports[0]}"\n'
                    'tracing.sample_ratio = "1%"\n'
                )(port, origin_ports),
                "untraced": make_seawall_factory(),
            }
        ),
        "routes": Job(
            {
                "seawall": make_seawall_factory(
                    routes="".join(f'{ROUTE_CONFIG}path = "{path}"\n' for path in PATHS)
                ),
                "nginx": lambda *ports: rig.start_nginx(*ports, server=locations),
                "haproxy": lambda *ports: rig.start_haproxy(
                    *ports, rules=f"  use_backend %[path,map_beg({directory}/paths)]"
                ),
            },
            url="http://127.0.0.1:{port}/api/v1/thing777/42",
        ),
        "endpoints": Job(DEFAULT_PROXIES, endpoint_count=1000),
    }


def build_cycling_client(directory: Path, count: int, request: str) -> list[str]:
    """Returns a wrk command that evaluates the Lua `request` with `n` cycling from 1 to `count`."""
    script = directory / f"cycle-{count}.lua"
    script.write_text(f"n = 0 function request() n = n % {count} + 1 return {request} end")
    return ["wrk", "-t1", "-c128", "-d1s", "-s", str(script)]


def build_cache_jobs(directory: Path) -> dict[str, Job]:
    route = ROUTE_CONFIG + 'cache = { ttl = "1h" }\n'
    zone = "proxy_cache_path @/c keys_zone=memory:1m;"
    nginx_cache_config = (
        "proxy_cache memory; proxy_cache_valid 1h; open_file_cache max=99; "
        f"{rig.NGINX_PROXY_LOCATION}"
    )
    rules = """  http-request cache-use memory
  http-response cache-store memory
cache memory
  total-max-size 256
  max-object-size 2000000
  max-age 3600"""
    proxies: dict[str, ProxyFactory] = {
        "seawall": make_seawall_factory(routes=route),
        "nginx": lambda *ports: rig.start_nginx(*ports, server=nginx_cache_config, http=zone),
        "haproxy": lambda *ports: rig.start_haproxy(*ports, rules=rules),
    }
    million_keys_client = build_cycling_client(
        directory, 1_000_000, 'wrk.format(nil, "/" .. (n * 7919 % 1000000))'
    )
    return {
        "hit": Job(proxies),
        "hit-small": Job(proxies, body_bytes=100),
        "hit-large": Job(
            proxies, client_command=["wrk", "-t1", "-c16", "-d1s"], body_bytes=1 << 20
        ),
        "hit-million": Job(
            {"seawall": make_seawall_factory('cache.memory = "2GiB"\n', route)},
            client_command=million_keys_client,
            body_bytes=100,
            warm_up_flags=["-d8s"],
        ),
        "hit-redis": Job(
            {
                "seawall": make_seawall_factory(
                    REDIS_CONFIG, route.replace(" }", ', local = "0s" }')
                )
            },
            client_command=build_cycling_client(directory, 10_000, 'wrk.format(nil, "/" .. n)'),
        ),
    }


def build_limit_jobs(directory: Path) -> dict[str, Job]:
    route = ROUTE_CONFIG + 'limits = "quota"\n'
    quota = '[limit.quota]\nrate = "1000000/s"\n'
    zone = "limit_req_zone $server_port zone=quota:1m rate=1r/m;"
    rules = """  stick-table type ip size 1k expire 1m store http_req_rate(1m)
  http-request track-sc0 src
  http-request return status 429 if { sc_http_req_rate(0) gt 1 }"""
    denied = (f"10.{n >> 15}.{n >> 7 & 255}.{(n & 127) * 2}\n" for n in range(1_000_000))
    (directory / "denied").write_text("".join(denied))
    all_features_route = (
        route + 'objective.availability = "99.9%"\ndedupe = {}\nfallback.status = 503\n'
    )
    return {
        "refuse": Job(
            {
                "seawall": make_seawall_factory('limit.quota.rate = "1/m"\n', route),
                "nginx": lambda *ports: rig.start_nginx(
                    *ports, server=f"limit_req zone=quota; {rig.NGINX_PROXY_LOCATION}", http=zone
                ),
                "haproxy": lambda *ports: rig.start_haproxy(*ports, rules=rules),
            },
            expects_refusals=True,
        ),
        "shared": Job(
            {
                "seawall": make_seawall_factory(REDIS_CONFIG + quota, route),
                "nginx": make_nginx_redis_factory('"all"'),
            }
        ),
        "shared-users": Job(
            {
                "seawall": make_seawall_factory(
                    f'{REDIS_CONFIG}{quota}key = "header:x-user"\n', route
                ),
                "nginx": make_nginx_redis_factory("ngx.var.http_x_user"),
            },
            client_command=build_cycling_client(
                directory, 10_000, 'wrk.format(nil, nil, {["X-User"] = "u" .. n})'
            ),
        ),
        "deny-million": Job(
            {
                "seawall": make_seawall_factory(f'deny_file = "{directory}/denied"\n'),
                "haproxy": lambda *ports: rig.start_haproxy(
                    *ports, rules=f"  http-request deny if {{ src -f {directory}/denied }}"
                ),
            }
        ),
        "everything": Job(
            {**DEFAULT_PROXIES, "seawall": make_seawall_factory(quota, all_features_route)}
        ),
    }


def generate_catalogue(size_bytes: int) -> str:
    """Returns JSON that compresses about as well as an API's responses."""
    rng = random.Random(size_bytes)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(500)]
    items = (
        {"id": rng.randrange(10**6), "name": " ".join(rng.choices(words, k=6)), "in_stock": True}
        for _ in range(size_bytes // 60)
    )
    return json.dumps(list(items))[:size_bytes]


def build_edge_jobs(directory: Path) -> dict[str, Job]:
    def build_job(routes: str, server: str, size_bytes: int, *flags: str) -> Job:
        client_count = 128 if size_bytes < 100_000 else 16
        return Job(
            {
                "seawall": make_seawall_factory(routes=routes),
                "nginx": lambda *ports: rig.start_nginx(*ports, server=server),
            },
            client_command=["wrk", "-t1", f"-c{client_count}", "-d1s", *flags],
        )

    proxy = rig.NGINX_PROXY_LOCATION
    jobs = {}
    for suffix, size_bytes in ("", 4096), ("-large", 1 << 20):
        file = directory / f"catalogue{suffix}.json"
        file.write_text(generate_catalogue(size_bytes))
        script = directory / f"upload{suffix}.lua"
        script.write_text(f'wrk.method = "POST" wrk.body = string.rep("x", {size_bytes})')
        files_route = f'[[route]]\nstatic_files = "{directory}"\n'
        gzip = f"gzip on; gzip_types *; gzip_comp_level {NGINX_GZIP_LEVEL}; {proxy}"
        jobs[f"file{suffix}"] = replace(
            build_job(files_route, f"root {directory};", size_bytes),
            url=f"http://127.0.0.1:{{port}}/{file.name}",
        )
        jobs[f"gzip{suffix}"] = replace(
            build_job(
                ROUTE_CONFIG + "compression = true", gzip, size_bytes, "-HAccept-Encoding: gzip"
            ),
            body_file=file,
        )
        jobs[f"upload{suffix}"] = replace(
            build_job(ROUTE_CONFIG, proxy, size_bytes, "-s", str(script)), origin_protocol="upload"
        )
    patterns = [f"^/shop{number}/([0-9]+)/reviews$" for number in range(50)]
    jobs["regex"] = replace(
        build_job(
            "".join(f'{ROUTE_CONFIG}path_regex = "{text}"\nrewrite = "/$1"\n' for text in patterns),
            "".join(f"location ~ {text} {{ proxy_pass http://origin/$1; }}" for text in patterns),
            1024,
        ),
        url="http://127.0.0.1:{port}/shop25/42/reviews",
    )
    auth_location = "location = /auth { internal; proxy_pass http://origin; }"
    jobs["auth"] = Job(
        {
            "seawall": lambda port, origin_ports: make_seawall_factory(
                routes=f'{ROUTE_CONFIG}forward_auth = "http://127.0.0.1:{origin_ports[0]}/auth"'
            )(port, origin_ports),
            "nginx": lambda *ports: rig.start_nginx(
                *ports, server=f"auth_request /auth; {auth_location} {proxy}"
            ),
        },
        # nginx closes a connection whose response to `auth_request` has a body.
        body_bytes=0,
    )
    return jobs


def make_nginx_redis_factory(key: str) -> ProxyFactory:
    """The conventional distributed rate limit: one Redis script call per request.

    It runs on Debian's nginx, for which the Lua module is built.
    """
    global_config = "".join(
        f"load_module /usr/lib/nginx/modules/{module}_module.so;"
        for module in ("ndk_http", "ngx_http_lua")
    )
    bucket_script = """local clock = redis.call('TIME') local now = clock[1] + clock[2] / 1e6
      local left, at = unpack(redis.call('HMGET', KEYS[1], 'left', 'at'))
      left = math.min(1e6, (left or 1e6) + 1e6 * (now - (at or now)))
      if left < 1 then return 0 end
      redis.call('HSET', KEYS[1], 'left', left - 1, 'at', now)
      return redis.call('EXPIRE', KEYS[1], 60)"""
    access = f"""access_by_lua_block {{
      local link = require("nginx.redis"):new()
      assert(link:connect("127.0.0.1", {REDIS_PORT}))
      package.bucket = package.bucket or link:script("load", [==[{bucket_script}]==])
      local granted = link:evalsha(package.bucket, 1, {key})
      link:set_keepalive(60000, 256)
      if granted ~= 1 then ngx.exit(429) end
    }}"""
    return lambda *ports: rig.start_nginx(
        *ports, server=access + rig.NGINX_PROXY_LOCATION, main_context=global_config, binary="nginx"
    )


def start_origin(job: Job, ports: list[int]) -> rig.ProcessContext:
    if job.origin_protocol == "http2":
        location = f"http2 on; location / {{ return 200 {'x' * job.body_bytes}; }}"
        return rig.start_nginx(ports[0], ports, server=location, core=rig.LOAD_CORE)
    arguments = {
        "http1": ["origin", str(job.body_file or job.body_bytes)],
        "websocket": ["websocket-origin"],
        "upload": ["upload-origin"],
    }[job.origin_protocol]
    command = [rig.build_binary("ends"), *arguments, *map(str, ports)]
    return rig.start_process(command, ports[-1], rig.LOAD_CORE)


def run_load(job: Job, name: str, port: int, extra_flags: list[str]) -> int:
    """Runs one round and returns its request count. Exits if the statuses are unexpected."""
    command = [
        "taskset",
        "-c",
        rig.LOAD_CORE,
        *job.client_command,
        *extra_flags,
        job.url.format(port=port),
    ]
    report = subprocess.check_output(command, text=True)
    match = re.search(r"(\d+) (requests in|succeeded, 0 failed)", report)
    error_count = sum(map(int, re.findall(r"Non-2xx or 3xx responses: (\d+)", report)))
    has_errors = error_count > (0 if name == "seawall" else MAX_PEER_ERROR_COUNT)
    if not match or has_errors != job.expects_refusals or "Socket errors" in report:
        raise SystemExit(f"unexpected responses from {name}: {report}")
    return int(match[1])


def measure_cpu_costs(job: Job, names: list[str]) -> dict[str, list[float]]:
    """Returns each proxy's CPU microseconds per request, for each round."""
    ports = rig.find_free_ports(job.endpoint_count + len(names))
    origin_ports = ports[len(names) :]
    costs = {name: list[float]() for name in names}
    with contextlib.ExitStack() as stack:
        stack.enter_context(start_origin(job, origin_ports))
        redis = stack.enter_context(rig.start_redis(REDIS_PORT))
        running = [
            (name, port, stack.enter_context(job.proxies[name](port, origin_ports)))
            for name, port in zip(names, ports, strict=False)
        ]
        for name, port, _ in running:
            run_load(job, name, port, job.warm_up_flags)
        for _ in range(ROUND_COUNT):
            for name, port, proxy in running:
                cpu_before_ns = proxy.read_cpu_ns() + redis.read_cpu_ns()
                request_count = run_load(job, name, port, [])
                costs[name].append(
                    (proxy.read_cpu_ns() + redis.read_cpu_ns() - cpu_before_ns)
                    / request_count
                    / 1000
                )
    return costs


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        jobs = (
            build_protocol_jobs(Path(directory))
            | build_cache_jobs(Path(directory))
            | build_limit_jobs(Path(directory))
            | build_edge_jobs(Path(directory))
        )
        job_names, proxies = rig.select_options(
            sys.argv[1:], list(jobs), [*jobs["forward"].proxies, "untraced"]
        )
        for name in job_names:
            costs = measure_cpu_costs(
                jobs[name], [proxy for proxy in proxies if proxy in jobs[name].proxies]
            )
            seawall_costs = costs.pop("seawall", None)
            columns = [f"seawall {median(seawall_costs):7.1f} us"] if seawall_costs else []
            for peer, peer_costs in costs.items():
                if seawall_costs:
                    columns.append(
                        f"{peer} {median(map(truediv, peer_costs, seawall_costs)):4.2f}x"
                    )
                else:
                    columns.append(f"{peer} {median(peer_costs):.1f} us")
            print(f"{name:14}{'   '.join(columns)}", flush=True)


if __name__ == "__main__":
    main()
