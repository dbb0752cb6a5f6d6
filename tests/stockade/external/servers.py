"""Says its argument to whoever connects to port 7000. `near` is a resolver too."""

import os
import socket
import sys
import threading


def answer(query):
    question = query[12 : query.index(0, 12) + 5]
    is_for_ipv4 = question[-3] == 1
    record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton("203.0.113.9")
    return query[:2] + b"\x81\x80\0\1\0" + bytes([is_for_ipv4, 0, 0, 0, 0]) + question + record * is_for_ipv4


def resolve_datagrams(server):
    while True:
        query, client = server.recvfrom(512)
        server.sendto(answer(query), client)


def resolve_streams(server):
    while True:
        with server.accept()[0].makefile("rwb", 0) as client:
            while length := client.read(2):
                reply = answer(client.read(int.from_bytes(length, "big")))
                client.write(len(reply).to_bytes(2, "big") + reply)


server = socket.create_server(("", 7000), family=socket.AF_INET6, dualstack_ipv6=True)
if sys.argv[1] == "near":
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind(("127.0.0.53", 53))
    threading.Thread(target=resolve_datagrams, args=[datagrams]).start()
    threading.Thread(target=resolve_streams, args=[socket.create_server(("127.0.0.53", 53))]).start()
print(os.getpid(), flush=True)
while True:
    with server.accept()[0] as client:
        client.send(sys.argv[1].encode())
