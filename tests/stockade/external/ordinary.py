"""What programs do with their own sockets. It prints `ok`, bare or confined."""

import errno
import select
import signal
import struct
import threading
from socket import *


def talk(server, client):
    client.send(b"x")
    with server.accept()[0] as accepted:
        assert accepted.recv(1) == b"x"


def full_server():
    """A connection to it waits until it accepts one."""
    server = create_server(("127.0.0.1", 0), backlog=0)
    return server, create_connection(server.getsockname())


# Servers, at every kind of address.
for family, at, to in [
    (AF_INET, "127.0.0.1", "localhost"),
    (AF_INET, "127.0.0.2", "127.0.0.2"),
    (AF_INET, "", "0.0.0.0"),
    (AF_INET, "", "192.168.77.1"),
    (AF_INET, "127.0.0.1", "::ffff:127.0.0.1"),
    (AF_INET6, "::1", "::1"),
    (AF_INET6, "", "::"),
    (AF_INET6, "", "fd77::1"),
]:
    with create_server((at, 0), family=family) as server:
        talk(server, create_connection((to, server.getsockname()[1])))

# From a socket that is bound, the unspecified address depends on the socket's own.
for source, to, at in [
    ("127.0.0.5", "0.0.0.0", "127.0.0.5"),
    ("::ffff:127.0.0.5", "::ffff:0.0.0.0", "127.0.0.5"),
    ("::ffff:127.0.0.5", "::", "127.0.0.1"),
]:
    with create_server((at, 0)) as server:
        talk(server, create_connection((to, server.getsockname()[1]), source_address=(source, 0)))

for family, at in (AF_INET, "127.0.0.1"), (AF_INET6, "::1"):
    one, other = socket(family, SOCK_DGRAM), socket(family, SOCK_DGRAM)
    one.bind((at, 0))
    other.connect(one.getsockname())
    one.connect(other.getsockname())
    other.send(b"x")
    one.sendto(b"y", other.getsockname())
    assert one.recv(1) + other.recv(1) == b"xy"

# A port that was only probed is free again, and nobody answers there.
with socket() as probe:
    probe.bind(("127.0.0.1", 0))
    free = probe.getsockname()
assert socket().connect_ex(free) == errno.ECONNREFUSED
server = socket()
server.bind(free)
server.listen()

# A socket keeps its options, its source address and its place in an epoll set.
client, events = socket(), select.epoll()
client.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
client.bind(("127.0.0.3", 0))
source = client.getsockname()
events.register(client, select.EPOLLOUT)
client.connect(free)
assert client.getsockopt(IPPROTO_TCP, TCP_NODELAY) and client.getblocking()
assert events.poll() == [(client.fileno(), select.EPOLLOUT)]
accepted, peer = server.accept()
assert peer == source
client.close()
assert accepted.recv(1) == b""

# Non-blocking, in a thread, and asking again how it went.
def without_blocking(to):
    client = socket()
    client.setblocking(False)
    assert client.connect_ex(to) == errno.EINPROGRESS
    select.select([], [client], [])
    results.append(client.connect_ex(to) or errno.EISCONN)


results = []
for to in free, ("192.168.77.2", 7000), ("192.168.77.2", 7001):
    thread = threading.Thread(target=without_blocking, args=[to])
    thread.start()
    thread.join()
assert results == [errno.EISCONN, errno.EISCONN, errno.ECONNREFUSED], results
assert socket().connect_ex(("192.168.77.2", 7001)) == errno.ECONNREFUSED
client = socket()
client.setblocking(False)
assert [client.connect_ex(("192.168.77.9", 80)) for _ in "12"] == [errno.EINPROGRESS, errno.EALREADY]

# A blocking connection ends at its time limit, and for a signal.
client = socket()
client.setsockopt(SOL_SOCKET, SO_SNDTIMEO, struct.pack("ll", 0, 100_000))
assert client.connect_ex(("192.168.77.9", 80)) == errno.EINPROGRESS
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    socket().connect(("192.168.77.9", 80))
    raise AssertionError("the slow host answered")
except KeyboardInterrupt:
    pass

# One that had to wait leaves the socket ready for another if it failed, and connected if not.
client = socket()
client.setsockopt(IPPROTO_TCP, TCP_USER_TIMEOUT, 100)
assert client.connect_ex(("192.168.77.9", 80)) == errno.ETIMEDOUT
assert client.connect_ex(("192.168.77.2", 7000)) == 0
assert client.recv(3) == b"far"
server, first = full_server()
threading.Timer(0.1, server.accept).start()
client = socket()
assert [client.connect_ex(server.getsockname()) for _ in "12"] == [0, errno.EISCONN]

# It goes on after a signal, whether the kernel restarts the call or the program waits.
for interrupts in False, True:
    server, first = full_server()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, interrupts)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    threading.Timer(0.4, server.accept).start()
    client = socket()
    client.connect(server.getsockname())
    signal.setitimer(signal.ITIMER_REAL, 0)
    talk(server, client)

assert gethostbyname("far.test") == "203.0.113.9"
assert getaddrinfo("far.test", 80)[0][4][0] == "203.0.113.9"
assert [name for _, name in if_nameindex()].count("near") == 1
print("ok")
