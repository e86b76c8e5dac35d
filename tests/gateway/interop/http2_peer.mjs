// An HTTP/2 server and its client: http2_peer.mjs serve|call HOST PORT
import { once } from "node:events";
import http2 from "node:http2";
import { text } from "node:stream/consumers";

const [mode, host, port] = process.argv.slice(2);

function runServer() {
  const server = http2.createServer({ settings: { maxConcurrentStreams: 8 } });
  let streamCount = 0;
  server.on("stream", (stream, headers) => {
    streamCount += 1;
    stream.on("close", () => (streamCount -= 1));
    stream.on("error", () => {});
    stream.additionalHeaders({ ":status": 103, link: "</a.css>" });
    stream.respond({ ":status": 200 });
    if (headers[":path"] === "/echo") stream.pipe(stream);
    if (headers[":path"] === "/count") stream.end(String(streamCount));
  });
  server.listen(port, host);
}

async function runClient() {
  setTimeout(() => process.exit(1), 30_000).unref();
  const session = http2.connect(`http://${host}:${port}`);
  const openStreams = Array.from({ length: 100 }, () => session.request({ ":path": "/hold" }));
  const responses = await Promise.all(openStreams.map((stream) => once(stream, "response")));
  console.log("open", responses.filter(([headers]) => headers[":status"] === 200).length);

  const cancelledStreams = Array.from({ length: 100 }, () => session.request({ ":path": "/hold" }));
  for (const stream of [...openStreams, ...cancelledStreams]) stream.close(http2.constants.NGHTTP2_CANCEL);

  // Node.js counts a cancelled stream against its limit until it has emitted `close`.
  while ((await text(session.request({ ":path": "/count" }))) !== "1");

  const echo = session.request({ ":method": "POST", ":path": "/echo" });
  const [interim] = await once(echo, "headers");
  for (let index = 0; index < 3000; index++) {
    await new Promise((resolve) => echo.write("twenty bytes of data", resolve));
  }
  console.log(interim.link, (await text(echo.end())).length);
  session.destroy();
}

await { serve: runServer, call: runClient }[mode]();
