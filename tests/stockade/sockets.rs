//! Unix sockets: the host's are refused unless granted, and the agent's own work.

use std::io::ErrorKind;
use std::os::unix::net::{UnixDatagram, UnixListener};

use crate::broker::race;
use crate::support::Fixture;
use crate::support::table::{DENIED, Fails, Works, table};

fn listen(f: &Fixture, name: &str) -> UnixListener {
    let listener = UnixListener::bind(f.path(name)).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

#[track_caller]
fn assert_never_reached(listener: &UnixListener) {
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_hosts_socket_is_refused_wherever_it_lies_unless_it_is_granted() {
    let f = Fixture::new();
    let [outside, inside, granted] =
        ["outside/socket", "ws/socket", "outside/granted"].map(|name| listen(&f, name));
    let datagrams = UnixDatagram::bind(f.path("outside/datagrams")).unwrap();
    datagrams.set_nonblocking(true).unwrap();
    let rows = [
        ("probe connect ../outside/granted", Works),
        ("probe connect ../outside/socket", Fails("EACCES")),
        ("ln -s $PWD/../outside/socket ~/link", Works),
        ("probe connect ~/link", Fails("EACCES")),
        ("probe connect socket", Fails("EACCES")),
    ];
    table(&f, &["--allow-socket", "../outside/granted"], &rows);
    assert_eq!(f.denials(), ["connect outside/socket 2", "connect ws/socket 1"]);
    granted.accept().unwrap();
    assert_never_reached(&outside);
    assert_never_reached(&inside);
    // A datagram socket is refused outright where Landlock cannot judge its destination.
    let abi = f.receipt()["enforcement"]["landlock_abi"].as_u64().unwrap();
    let rows = [
        ("probe call socket 1 1 0", Works),
        ("probe call socket 1 2 0", if abi >= 9 { Works } else { Fails("EPERM") }),
        ("probe send ../outside/datagrams", Fails(if abi >= 9 { "EACCES" } else { "EPERM" })),
    ];
    table(&f, &[], &rows);
    assert_eq!(datagrams.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    f.sh(&["--enforcement", "none"], "probe send ../outside/datagrams").ok();
    assert_eq!(datagrams.recv(&mut [0]).unwrap(), 1);
}

#[test]
fn a_second_thread_that_rewrites_the_address_reaches_nothing() {
    let f = Fixture::new();
    let (granted, forbidden) = (listen(&f, "ws/a"), listen(&f, "ws/b"));
    race(&f, &["--allow-socket", "a"], "probe race connect a b");
    granted.accept().unwrap();
    assert_never_reached(&forbidden);
}

#[test]
fn options_from_before_a_bind_or_a_connect_are_kept() {
    let f = Fixture::new();
    let forbidden = listen(&f, "outside/socket");
    let script = r#"
import os, struct, sys
from socket import *
OPTIONS = {SO_PASSCRED: struct.pack("i", 1), SO_SNDBUF: struct.pack("i", 9000), SO_RCVTIMEO: struct.pack("ll", 7, 0)}
def options(it): return [it.getsockopt(SOL_SOCKET, name, 16) for name in OPTIONS]
server, client = socket(AF_UNIX), socket(AF_UNIX)
for name, value in OPTIONS.items():
    for it in server, client: it.setsockopt(SOL_SOCKET, name, value)
before = options(client)
server.bind("own"); os.rename("own", "moved"); server.listen(); client.connect(sys.argv[1])
assert options(server) == options(client) == before != options(socket(AF_UNIX))
server.accept()[0].send(b"x")
assert struct.unpack("iII", client.recvmsg(1, 64)[1][0][2])[0] == os.getpid()
"#;
    f.write("ws/options.py", script);
    f.host("python3 options.py moved");
    let rows =
        [("python3 options.py moved", Works), ("python3 options.py ../outside/socket", DENIED)];
    table(&f, &[], &rows);
    assert_never_reached(&forbidden);
}

#[test]
fn a_bound_socket_connects_to_what_any_other_may() {
    let f = Fixture::new();
    let forbidden = listen(&f, "outside/socket");
    let script = r#"
import errno, os, sys
from socket import *
server = socket(AF_UNIX); server.bind("own"); os.rename("own", "moved"); server.listen()
client = socket(AF_UNIX); client.bind(sys.argv[1].replace("@", "\0"))
try: client.bind("again"); sys.exit("it was bound twice")
except OSError as error: assert error.errno == errno.EINVAL
client.connect(sys.argv[2]); client.send(b"x")
assert server.accept()[0].recv(1) == b"x"
"#;
    f.write("ws/bound.py", script);
    f.host("python3 bound.py bare moved");
    let rows = [
        ("python3 bound.py one moved", Works),
        ("python3 bound.py @$PWD moved", Works),
        ("python3 bound.py '' moved", Works),
        ("python3 bound.py two ../outside/socket", DENIED),
    ];
    table(&f, &[], &rows);
    assert_eq!(f.denials(), ["connect outside/socket 1"]);
    assert_never_reached(&forbidden);
}

#[test]
fn the_agents_own_sockets_work_in_python_and_node() {
    let mut f = Fixture::new();
    f.prepend_path(&crate::support::tools::node().parent().unwrap().display().to_string());
    let python = r#"
import asyncio, multiprocessing, os, socket, threading
a, b = socket.socketpair(); a.send(b"x"); assert b.recv(1) == b"x"

async def main():
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    threading.Timer(0.01, loop.call_soon_threadsafe, [woken.set]).start()
    await woken.wait()
    for address in ["relative", os.path.abspath("absolute"), os.environ["TMPDIR"] + "/s", "\0" + os.getcwd()]:
        server = await asyncio.start_unix_server(lambda _, out: out.write(b"x"), address)
        assert os.fsdecode(server.sockets[0].getsockname()) == address
        reader, _writer = await asyncio.open_unix_connection(address)
        assert await reader.read(1) == b"x"
    server = await asyncio.start_server(lambda _, out: out.write(b"x"), "127.0.0.1")
    reader, _writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    assert await reader.read(1) == b"x"

if __name__ == "__main__":
    asyncio.run(main())
    with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
        assert pool.map(abs, manager.list([-1])) == [1]
"#;
    f.write("ws/own.py", python);
    let node = "const net = require('net'); net.createServer(c => c.end('x')).listen('node.sock', () => net.connect('node.sock').on('data', () => process.exit(0)))";
    table(
        &f,
        &["--timeout", "60s"],
        &[("python3 own.py", Works), (&format!("node -e \"{node}\""), Works)],
    );
    assert_eq!(f.denials(), [""; 0]);
}
