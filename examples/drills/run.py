#!/usr/bin/env python3
"""Runs the four drills against a two-zone stack that it starts in a temporary directory."""

import argparse
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import stack

EXAMPLE_DIRECTORY = Path(__file__).resolve().parent

# For each drill, a pattern for the gateway config lines that enable the protection under test.
PROTECTION_PATTERNS = {
    "instance": r'address = ".*:18(102|20.)"',  # the other instances
    "zone": r'address = ".*:1820."|mysql://.*:18206',  # the other zone's nodes
    "cache": r"^fallback =",
    "database": r"mysql://.*:{replica}",  # the replica's address
}


def start_gateways(seawall_binary: str, exclude_pattern: str | None) -> None:
    """Restarts both gateways, so that no drill depends on state learned in a previous one."""
    stack.kill_processes("gateway-*")
    for zone, port in (("a", 18100), ("b", 18200)):
        lines = (EXAMPLE_DIRECTORY / f"gateway-{zone}.toml").read_text().splitlines(keepends=True)
        config = "".join(
            line for line in lines if not (exclude_pattern and re.search(exclude_pattern, line))
        )
        Path(f"gateway-{zone}.toml").write_text(config.replace("127.0.0.1", stack.HOST))
        start_gateway(seawall_binary, zone, port)


def start_gateway(seawall_binary: str, zone: str, port: int) -> None:
    if (stack.RUN_DIRECTORY / f"gateway-{zone}.pid").exists():
        stack.wait_until("the previous gateway has exited", lambda: not stack.is_listening(port))
    stack.start_process(
        f"gateway-{zone}", [seawall_binary, "run", "-c", f"gateway-{zone}.toml"], port
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seawall", default=str(EXAMPLE_DIRECTORY.parents[1] / "target/release/seawall")
    )
    parser.add_argument("--host", default=stack.HOST, type=ipaddress.IPv4Address)
    parser.add_argument("--unprotected", action="store_true", help="disable each protection")
    parser.add_argument("--reports", type=Path, metavar="DIRECTORY", help="write HTML reports here")
    parser.add_argument("--json", action="store_true", help="print one object for each drill")
    parser.add_argument("drills", nargs="*", metavar="DRILL", help=", ".join(PROTECTION_PATTERNS))
    arguments = parser.parse_args()
    if not arguments.host.is_loopback:
        parser.error("the stack has no passwords, so --host must be a loopback address")
    if unknown := set(arguments.drills) - set(PROTECTION_PATTERNS):
        parser.error(f"no such drill: {min(unknown)}")
    stack.HOST = os.environ["STACK_HOST"] = str(arguments.host)
    os.environ["PATH"] += ":/usr/sbin"
    for program in (arguments.seawall, "mariadbd", "mariadb", "redis-server"):
        if not shutil.which(program):
            sys.exit(f"cannot find {program}: build Seawall, and install MariaDB and Redis")
    seawall_binary = os.path.abspath(shutil.which(arguments.seawall) or "")
    report_directory = arguments.reports and arguments.reports.absolute()
    if report_directory:
        report_directory.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    failure_count = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.chdir(directory)
        for file in [*EXAMPLE_DIRECTORY.glob("*.toml"), *EXAMPLE_DIRECTORY.glob("*.py")]:
            Path(file.name).write_text(file.read_text().replace("127.0.0.1", stack.HOST))
        try:
            stack.start_all()
            for name in (
                key
                for key in PROTECTION_PATTERNS
                if key in (arguments.drills or PROTECTION_PATTERNS)
            ):
                replica = next(
                    port for port in stack.DATABASE_PORTS if port != stack.find_primary()
                )
                exclude_pattern = PROTECTION_PATTERNS[name].format(replica=replica)
                start_gateways(seawall_binary, exclude_pattern if arguments.unprotected else None)
                command = [seawall_binary, "drill", f"{name}.toml"]
                command += ["--json"] if arguments.json else []
                command += (
                    ["--report", str(report_directory / f"{name}.html")] if report_directory else []
                )
                failure_count += run_drill(command) != 0
        finally:
            stack.kill_processes("*")
    return 1 if failure_count else 0


def run_drill(command: list[str]) -> int:
    """Returns the exit code. If interrupted, it waits for the undo, which may restart a process."""
    with subprocess.Popen(command) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise


if __name__ == "__main__":
    sys.exit(main())
