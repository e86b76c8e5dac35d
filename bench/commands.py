#!/usr/bin/env python3
"""Times each terminating command and each admin API endpoint, with 1,000 routes.

load.py measures `load` and `capacity`. The duration of `demo` and `drill` is that of their traffic.
"""

import functools
import json
import subprocess
import textwrap
import urllib.request

import rig

DRILL_TEMPLATE = """name = "slow"
gateway = "config"
traffic = [{{ url = "http://127.0.0.1:{port}/p1", rate = "10/s" }}]
require.availability = "99%"
fault = [{{ cut = "app", for = "1s" }}]
"""
# Each entry restores the gateway's previous state.
CTL_COMMANDS = [
    "status",
    "open",
    "degrade r1; restore r1",
    "limit quota 5/s; undo",
    "deny 192.0.2.1; undo",
    "observe app; undo",
    "drain {spare}; undrain {spare}",
    "purge --prefix /p1",
    "deferred",
    "jobs",
    "events",
    "history",
]
# This endpoint streams until the client disconnects.
STREAMING_PATH = "/api/tail"


def print_durations(title: str, durations_ms: dict[str, float]) -> None:
    summary = ", ".join(f"{name}~{duration_ms:.1f}" for name, duration_ms in durations_ms.items())
    print(
        textwrap.fill(f"{title}, in ms: {summary}", 110, subsequent_indent="  ").replace("~", " ")
    )


def main() -> None:
    port, admin_port, origin_port, spare, redis_port = rig.find_free_ports(5)
    route = '[[route]]\nupstream = "app"\ncache = {}\nlimits = "quota"\n'
    routes = "".join(f'{route}name = "r{index}"\npath = "/p{index}"\n' for index in range(1000))
    upstream = rig.format_upstream_config([origin_port, spare])
    config = f'drills = true\nlimit.quota.rate = "1000/s"\n{upstream}{routes}'
    with (
        rig.start_origin(origin_port),
        rig.start_redis(redis_port),
        rig.start_seawall(port, config, admin_port=admin_port) as gateway,
    ):
        (gateway.directory / "drill").write_text(DRILL_TEMPLATE.format(port=port))

        def measure_commands_ms(lines: str, prefix: str = "") -> float:
            def run_commands() -> None:
                for line in lines.split("; "):
                    argv = [rig.build_binary("seawall"), *prefix.split(), *line.split()]
                    subprocess.run(argv, cwd=gateway.directory, check=True, capture_output=True)
                (gateway.directory / "new").unlink(missing_ok=True)

            return rig.measure_median_ms(run_commands) / len(lines.split("; "))

        commands = [
            "init -c new http://127.0.0.1:3000",
            "check -c config",
            "explain -c config GET /p7",
            "plan --peak 200k --knee 1800",
            "drill --dry-run drill",
            f"lead --redis redis://127.0.0.1:{redis_port} bench -- true",
            "schema",
            "completions bash",
            "man pages",
        ]
        print_durations(
            "commands", {line.split()[0]: measure_commands_ms(line) for line in commands}
        )
        lines = (line.format(spare=f"127.0.0.1:{spare}") for line in CTL_COMMANDS)
        print_durations(
            "ctl", {line.split()[0]: measure_commands_ms(line, "ctl -c config") for line in lines}
        )

        token = (gateway.directory / "state/admin-token").read_text().strip()

        def fetch_admin_path(path: str) -> bytes:
            headers = {"Authorization": f"Bearer {token}"}
            request = urllib.request.Request(
                f"http://127.0.0.1:{admin_port}{path}", headers=headers
            )
            return bytes(urllib.request.urlopen(request).read())

        paths = json.loads(fetch_admin_path("/api/openapi.json"))["paths"]
        get_paths = ["/", "/livez", "/readyz", "/healthz", "/metrics"]
        get_paths += [path for path in paths if "get" in paths[path] and path != STREAMING_PATH]
        print_durations(
            "GET",
            {
                path: rig.measure_median_ms(functools.partial(fetch_admin_path, path))
                for path in get_paths
            },
        )


if __name__ == "__main__":
    main()
