"""A sample shop with orders in MariaDB and a catalog in Redis: app.py HOST PORT DATABASE REDIS"""

import re
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def run_sql(host: str, port: int, statement: str) -> str | None:
    """Returns the rows, or None on any failure. It runs the CLI client, so it needs no driver."""
    client = ["mariadb", "--no-defaults", "--skip-ssl", "-BN", "-uroot", f"-h{host}", f"-P{port}"]
    try:
        result = subprocess.run(
            [*client, "-e", statement], capture_output=True, text=True, timeout=5
        )
    except subprocess.TimeoutExpired:
        return None
    return result.stdout.strip() if result.returncode == 0 else None


class ShopHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if order_id := self.parse_order_id():
            row = run_sql(HOST, DATABASE_PORT, f"SELECT n FROM shop.orders WHERE n = {order_id}")
            self.send_text(503 if row is None else 200 if row else 404, row or "")
        elif self.path == "/catalog":
            self.serve_catalog()
        else:
            self.send_text(200 if self.path in ("/", "/healthz") else 404, "")

    def do_PUT(self) -> None:
        self.rfile.read(int(self.headers.get("content-length", 0)))
        if order_id := self.parse_order_id():
            result = run_sql(HOST, DATABASE_PORT, f"REPLACE INTO shop.orders VALUES ({order_id})")
            self.send_text(503 if result is None else 201, "")
        else:
            self.send_text(404, "")

    def parse_order_id(self) -> str | None:
        match = re.fullmatch(r"/orders/([0-9]{1,18})", self.path)
        return match[1] if match else None

    def serve_catalog(self) -> None:
        try:
            with socket.create_connection((HOST, REDIS_PORT), timeout=1) as redis:
                redis.sendall(b"GET catalog\r\n")
                reply = redis.recv(4096)
        except OSError:
            reply = b""
        self.send_text(200 if reply.startswith(b"$") else 500, "[]")

    def send_text(self, status: int, body: str) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    HOST = sys.argv[1]
    PORT, DATABASE_PORT, REDIS_PORT = map(int, sys.argv[2:])
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((HOST, PORT), ShopHandler).serve_forever()
