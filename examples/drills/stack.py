"""The processes of a two-zone stack. It runs in the current directory, to which run.py copies it.

The drills' undo commands call it to restart a process: `app PORT`, `redis` or `rejoin`.
Ports 181xx are zone a, and 182xx are zone b.
"""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from app import run_sql

HOST = os.environ.get("STACK_HOST", "127.0.0.1")
APP_PORTS = (18101, 18102, 18201, 18202)
DATABASE_PORTS = (18106, 18206)
REDIS_PORT = 18379
RUN_DIRECTORY = Path("run")
MARIADB_OPTIONS = ["--no-defaults", f"--user={getpass.getuser()}", "--innodb-log-file-size=4M"]


def wait_until(description: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out after 60 s waiting until {description}")
        time.sleep(0.1)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def start_process(name: str, command: list[str], port: int | None = None) -> None:
    if port and is_listening(port):
        sys.exit(f"{HOST}:{port} is in use: choose another address with --host")
    with (RUN_DIRECTORY / f"{name}.log").open("a") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    (RUN_DIRECTORY / f"{name}.pid").write_text(str(process.pid))
    if port:
        wait_until(f"{name} listens", lambda: process.poll() is not None or is_listening(port))
        if process.returncode is not None:
            sys.exit(f"{name} stopped:\n{(RUN_DIRECTORY / f'{name}.log').read_text()}")


def kill_processes(pattern: str) -> None:
    """Kills the processes whose PID files match `pattern`.

    A process with a different working directory has reused the PID, and is skipped.
    """
    for file in RUN_DIRECTORY.glob(f"{pattern}.pid"):
        with contextlib.suppress(OSError):
            pid = int(file.read_text())
            if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(Path.cwd()):
                os.kill(pid, signal.SIGKILL)


def start_app(port: int) -> None:
    ports = [port, port // 100 * 100 + 5, REDIS_PORT]
    start_process(f"app-{port}", [sys.executable, "app.py", HOST, *map(str, ports)], port)


def start_redis() -> None:
    start_process(
        "redis",
        ["redis-server", "--bind", HOST, "--port", str(REDIS_PORT), "--save", ""],
        REDIS_PORT,
    )


def start_database(port: int) -> None:
    """Starts an empty, read-only node."""
    data_directory = (RUN_DIRECTORY / f"database-{port}").absolute()
    shutil.rmtree(data_directory, ignore_errors=True)
    shutil.copytree(RUN_DIRECTORY / "empty", data_directory)
    options = (
        f"--bind-address={HOST} --port={port} --socket=socket --skip-name-resolve --read-only "
        # A rejoining node needs a new server ID, or it would skip the events that it once wrote.
        f"--server-id={time.time_ns() // 1000 % 2**31 + 1} --log-bin=log --log-slave-updates "
        "--rpl-semi-sync-slave-enabled --rpl-semi-sync-master-wait-point=AFTER_SYNC "
        "--rpl-semi-sync-master-wait-no-slave=OFF --skip-grant-tables"
    )
    directory_options = [f"--datadir={data_directory}", f"--tmpdir={data_directory}"]
    start_process(
        f"database-{port}",
        ["mariadbd", *MARIADB_OPTIONS, *directory_options, *options.split()],
        port,
    )


def promote_replica(port: int) -> None:
    """Waits until the node has applied its relay log, and then enables writes."""
    run_sql(HOST, port, "STOP SLAVE IO_THREAD")
    applied_query = (
        "SELECT 1 FROM information_schema.processlist WHERE state LIKE '%read all relay log%'"
    )
    is_replica = run_sql(HOST, port, "SHOW SLAVE STATUS")
    wait_until(
        "the replica has caught up", lambda: not is_replica or run_sql(HOST, port, applied_query)
    )
    promote_statement = (
        "STOP SLAVE; RESET SLAVE ALL; SET GLOBAL rpl_semi_sync_master_enabled=1, read_only=0"
    )
    wait_until(
        "the replica is promoted", lambda: run_sql(HOST, port, promote_statement) is not None
    )
    shutil.copy(RUN_DIRECTORY / f"database-{port}.pid", RUN_DIRECTORY / "primary.pid")


def find_primary() -> int | None:
    return next(
        (
            port
            for port in DATABASE_PORTS
            if run_sql(HOST, port, "SELECT @@read_only") in ("0", "OFF")
        ),
        None,
    )


def rejoin_database() -> None:
    """Rebuilds the node that is down, as a semi-synchronous replica of the other."""
    wait_until("there is a primary", find_primary)
    primary_port = find_primary()
    for port in DATABASE_PORTS:
        if primary_port and not is_listening(port):
            start_database(port)
            start_replication(port, primary_port)


def start_replication(port: int, primary_port: int) -> None:
    master_options = (
        f"MASTER_HOST='{HOST}', MASTER_PORT={primary_port}, "
        "MASTER_USER='root', MASTER_USE_GTID=slave_pos"
    )
    change_statement = f"CHANGE MASTER TO {master_options}; START SLAVE"
    wait_until("replication has started", lambda: run_sql(HOST, port, change_statement) is not None)
    clients_query = "SHOW STATUS LIKE 'Rpl_semi_sync_master_clients'"
    wait_until(
        "semi-synchronous replication is active",
        lambda: (run_sql(HOST, primary_port, clients_query) or "").endswith("\t1"),
    )
    position = run_sql(HOST, primary_port, "SELECT @@gtid_binlog_pos")
    gtid_wait_query = f"SELECT MASTER_GTID_WAIT('{position}', 1)"
    wait_until("the replica has caught up", lambda: run_sql(HOST, port, gtid_wait_query) == "0")


def run_failover_loop() -> None:
    """Simulates a failover tool: promotes the replica after two failed checks of the primary."""
    primary_port, replica_port = DATABASE_PORTS
    failed_checks = 0
    while True:
        failed_checks = 0 if is_listening(primary_port) else failed_checks + 1
        if failed_checks >= 2 and is_listening(replica_port):
            promote_replica(replica_port)
            primary_port, replica_port = replica_port, primary_port
            failed_checks = 0
        time.sleep(0.2)


def start_all() -> None:
    """Starts every process except the gateways."""
    RUN_DIRECTORY.mkdir()
    template_directory = (RUN_DIRECTORY / "empty").absolute()
    install_command = [
        "mariadb-install-db",
        *MARIADB_OPTIONS,
        f"--datadir={template_directory}",
        f"--tmpdir={RUN_DIRECTORY.absolute()}",
    ]
    subprocess.run([*install_command, "--skip-test-db"], check=True, capture_output=True)
    start_database(DATABASE_PORTS[0])
    promote_replica(DATABASE_PORTS[0])
    schema = "CREATE DATABASE shop; CREATE TABLE shop.orders (n BIGINT PRIMARY KEY)"
    wait_until("the table exists", lambda: run_sql(HOST, DATABASE_PORTS[0], schema) is not None)
    rejoin_database()
    start_process("failover", [sys.executable, "stack.py", "failover"])
    start_redis()
    for port in APP_PORTS:
        start_app(port)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["app", port]:
            start_app(int(port))
        case ["redis"]:
            start_redis()
        case ["rejoin"]:
            rejoin_database()
        case ["failover"]:
            run_failover_loop()
        case _:
            sys.exit(__doc__)
