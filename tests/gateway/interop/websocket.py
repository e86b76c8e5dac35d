"""Echoes WebSocket messages: websocket.py HOST:PORT"""

import asyncio
import sys

import websockets


async def echo_messages(socket):
    async for message in socket:
        await socket.send(message)


async def main():
    host, port = sys.argv[1].split(":")
    async with websockets.serve(echo_messages, host, int(port)):
        await asyncio.Future()


asyncio.run(main())
