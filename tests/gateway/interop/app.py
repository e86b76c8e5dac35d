"""A WSGI app with cookies, a redirect, uploads and an event stream."""

import hashlib
import json

PAGE = b"""<!doctype html><script type="module">
const upload = await (await fetch("/echo", { method: "POST", body: "x".repeat(300000) })).json();
const collectMessages = (source, count, decode) => new Promise(resolve => {
  const messages = [];
  source.onmessage = event => {
    if (messages.push(decode(event.data)) == count) { source.close(); resolve(messages); }
  };
});
const events = await collectMessages(new EventSource("/events"), 3, data => data);
const socket = new WebSocket(`ws://${location.host}/socket`);
socket.onopen = () => { socket.send("hello"); socket.send(new Uint8Array(200000)); };
const echoes = await collectMessages(socket, 2, data => data.size ?? data);
const cookies = upload.cookie.replace(" ", "");
fetch(`/report?cookies=${cookies}&posted=${upload.length}&events=${events}&socket=${echoes}`);
</script>"""


def application(environ, start_response):
    path = environ["PATH_INFO"]
    if path == "/login":
        cookies = [("Set-Cookie", "session=1"), ("Set-Cookie", "theme=dark")]
        start_response("302 Found", [("Location", f"http://{environ['HTTP_HOST']}/"), *cookies])
        return []
    if path == "/events":
        start_response("200 OK", [("Content-Type", "text/event-stream")])
        return (f"data: {number}\n\n".encode() for number in range(3))
    if path == "/download":
        start_response("200 OK", [("Content-Length", str(8 << 20))])
        return (bytes(1 << 20) for _ in range(8))
    if path.startswith("/echo"):
        body = environ["wsgi.input"].read()
        start_response("200 OK", [("Content-Type", "application/json")])
        request_summary = {
            "target": [environ["REQUEST_METHOD"], path, environ["QUERY_STRING"]],
            "cookie": environ.get("HTTP_COOKIE"),
            "length": len(body),
            "digest": hashlib.sha256(body).hexdigest(),
        }
        return [json.dumps(request_summary).encode()]
    start_response("200 OK", [("Content-Type", "text/html")])
    return [PAGE]
