"""A gRPC server and client that exchange raw bytes: grpc_peer.py serve|call HOST:PORT"""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def handle_unary(message, context):
    context.set_trailing_metadata([("note", "done")])
    return message


def handle_chat(messages, _context):
    return (message.upper() for message in messages)


def handle_missing(_message, context):
    context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")


def run_server(address):
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(handle_unary),
        "Chat": grpc.stream_stream_rpc_method_handler(handle_chat),
        "Missing": grpc.unary_unary_rpc_method_handler(handle_missing),
    }
    handler = grpc.method_handlers_generic_handler("test.Shop", methods)
    server = grpc.server(ThreadPoolExecutor(4), handlers=[handler])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def run_client(address):
    channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
    response, call = channel.unary_unary("/test.Shop/Unary").with_call(b"x" * 3_000_000, timeout=30)
    print("unary", len(response), dict(call.trailing_metadata())["note"])

    # Each request message is sent only after the response to the previous one has arrived.
    requests = queue.Queue()
    received = []
    responses = channel.stream_stream("/test.Shop/Chat")(iter(requests.get, None), timeout=30)
    for message in b"a", b"b", b"c":
        requests.put(message)
        received.append(next(responses).decode())
    requests.put(None)
    print("chat", *received, *responses)

    for method in "/test.Shop/Missing", "/test.Gone/Any":
        try:
            channel.unary_unary(method)(b"", timeout=30)
        except grpc.RpcError as error:
            print(error.code().name, error.details())


{"serve": run_server, "call": run_client}[sys.argv[1]](sys.argv[2])
