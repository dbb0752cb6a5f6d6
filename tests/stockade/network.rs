//! `allowlist` and `none`: the egress proxy, and the broker that leaves no other way out.

use std::io::ErrorKind;

use serde_json::json;

use crate::support::peer::{Peer, provider};
use crate::support::{Fixture, Who};

const VIA: &str = "via() { curl -sS --noproxy '' -x $HTTPS_PROXY \"$@\" 2>&1; echo; }";

fn python(f: &Fixture, options: &[&str], script: &str) -> crate::support::Out {
    let prelude = "import errno, socket, threading\nfrom socket import *\n\
        def attempt(act):\n try: act(); print('ok')\n except OSError as e: print(errno.errorcode[e.errno])\n";
    f.run(&[options, &["python3", "-c", &format!("{prelude}{script}")]].concat())
}

#[test]
fn the_allowed_listener_answers_and_the_other_is_refused_by_every_route() {
    let (allowed, other) = (Peer::saying("yes"), Peer::saying("no"));
    let f = Fixture::of(Who::User);
    let (a, b) = (&allowed.address, &other.address);
    let script = format!(
        "{VIA}; via {a}; via -p {a}; curl -s {a}; echo; via localhost:{}
         via {b}; via -pv {b} | grep -o 'HTTP/1.1 403.*;'; curl -s {b}; echo $?",
        allowed.port
    );
    let why = format!("stockade: {b} is not an allowed host;");
    let name = format!("localhost:{}", allowed.port);
    f.sh(&["--allow-host", a, "--allow-host", &name], &script).prints(&format!(
        "yes\nyes\nyes\nyes\n{why} the user can add --allow-host {b}\n\nHTTP/1.1 403 {why}\n7"
    ));
    assert_eq!((allowed.requests().len(), other.requests().len()), (4, 0));
    assert_eq!(f.denials(), [format!("network {b} 3")]);
    assert_eq!(f.receipt()["network"], json!({"mode": "allowlist", "allowed_hosts": [a, name]}));

    f.write("suggested.toml", f.run(&["suggest"]).ok().stdout);
    f.sh(&["--policy", &f.at("suggested.toml")], &format!("{VIA}; via {a}; via {b}"))
        .prints("yes\nno");
}

#[test]
fn a_name_or_a_wildcard_does_not_open_loopback() {
    let other = Peer::saying("no");
    let f = Fixture::new();
    let script =
        format!("{VIA}; via localhost:{0}; via 127.0.0.1:{0}; curl -s localhost:{0}", other.port);
    let out = f
        .sh(&["--allow-host", "localhost", "--allow-host", "*"], &script)
        .says("allow 127.0.0.1 instead");
    assert_eq!(out.stdout.matches("leads to the loopback address").count(), 2);
    assert!(other.requests().is_empty());
    let [by_address, by_name] = ["127.0.0.1", "localhost"].map(|it| format!("{it}:{}", other.port));
    assert_eq!(f.denials(), [format!("network {by_address} 3")]);
    f.sh(&["--allow-host", &by_address, "--allow-host", &by_name], &script).prints("no\nno\nno");
}

#[test]
fn no_other_kind_of_socket_or_address_leads_out() {
    let other = Peer::saying("no");
    let udp = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let script = format!(
        "port = {}
attempt(lambda: socket().connect(('127.0.0.1', port)))
attempt(lambda: socket().connect(('0.0.0.0', port)))
attempt(lambda: socket(AF_INET6).connect(('::ffff:127.0.0.1', port)))
attempt(lambda: create_connection(('127.0.0.1', port), source_address=('127.0.0.1', 0)))
attempt(lambda: socket(AF_INET, SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {})))
attempt(lambda: socket(AF_NETLINK, SOCK_RAW, 4))
attempt(if_nameindex)",
        other.port,
        udp.local_addr().unwrap().port()
    );
    let f = Fixture::new();
    python(&f, &["--network", "open"], &script).prints(&["ok"; 7].join("\n"));
    python(&f, &["--network", "none"], &script).prints(&format!("{}ok", "EACCES\n".repeat(6)));
    let script = format!(
        "attempt(lambda: socket().sendto(b'x', MSG_FASTOPEN, ('127.0.0.1', {})))
attempt(lambda: socket(AF_INET, SOCK_STREAM, 262))
attempt(lambda: socket().setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b''))
own = create_server(('127.0.0.11', 0)); attempt(lambda: socket().connect(own.getsockname()))
print(socket().getsockopt(SOL_SOCKET, SO_BINDTODEVICE, 16))",
        other.port
    );
    python(&f, &["--network", "none"], &script)
        .prints("ENOTSUP\nEPROTONOSUPPORT\nEPERM\nEACCES\nb'lo\\x00'");
}

#[test]
fn swapping_descriptors_under_a_connect_wins_nothing() {
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    other.set_nonblocking(true).unwrap();
    let script = format!(
        "import os\ntcp, (pair, _) = socket(), socketpair()\nslot = socket()
def flip():
  while True: os.dup2(pair.fileno(), slot.fileno()); os.dup2(tcp.fileno(), slot.fileno())
threading.Thread(target=flip, daemon=True).start()
seen = set()
while len(seen) < 2 or any(seen.add(slot.connect_ex(to)) for _ in range(3000)):
  to = ('127.0.0.1', {}); seen.add(slot.connect_ex(to))
print(errno.EACCES in seen, seen - {{errno.EACCES}} <= {{errno.EINVAL, errno.EISCONN}})",
        other.local_addr().unwrap().port()
    );
    python(&Fixture::new(), &["--network", "none"], &script).prints("True True");
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_agents_own_servers_work() {
    let script = "
def talk(server, *to, **how):
  client = create_connection((*to, server.getsockname()[1]), **how); client.send(b'x')
  assert server.accept()[0].recv(1) == b'x'
probe = socket(); probe.bind(('', 0)); port = probe.getsockname()[1]; probe.close()
attempt(lambda: socket().connect(('127.0.0.1', port)))
attempt(lambda: talk(create_server(('', port)), 'localhost'))
attempt(lambda: talk(create_server(('127.0.0.1', 0)), '0.0.0.0', timeout=60))
attempt(lambda: talk(create_server(('', 0)), '127.0.0.1', source_address=('127.0.0.1', 0)))
unbound = socket(); unbound.listen()
many = [socket() for _ in range(200)]
attempt(lambda: talk(unbound, '127.0.0.1'))
attempt(lambda: many[0].connect(('127.0.0.1', unbound.getsockname()[1])))
tuned = socket(); tuned.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1); tuned.connect(('127.0.0.1', unbound.getsockname()[1]))
print(tuned.getsockopt(IPPROTO_TCP, TCP_NODELAY))
unix = socket(AF_UNIX); unix.bind('own'); unix.listen()
attempt(lambda: socket(AF_UNIX).connect('own'))";
    let f = Fixture::of(Who::User);
    python(&f, &["--network", "none"], script).prints("ECONNREFUSED\nok\nok\nok\nok\nok\n1\nok");
    assert_eq!(f.denials(), [""; 0]);
}

#[test]
fn the_model_is_reachable_with_no_network_and_only_through_the_gateway() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    let script = format!(
        "status a; status a --noproxy '' -x $HTTP_PROXY; status a -p --noproxy '' -x $HTTP_PROXY; curl -s {}",
        upstream.url
    );
    f.agent(&["--network", "none"], &script).exits(7).prints("200\n200\n200");
    assert_eq!(f.denials(), [format!("network {} 1", upstream.address)]);
    f.agent(
        &["--network", "none", "--gateway", "off"],
        "status a; status a --noproxy '' -x $HTTP_PROXY",
    )
    .prints("200\n200");
}

#[test]
fn the_callers_proxy_carries_what_is_allowed_and_stays_hidden() {
    let far = Peer::saying("far");
    let proxy = Peer::proxy(&far.address, &far);
    let mut f = Fixture::new();
    f.set("HTTPS_PROXY", format!("http://me:hidden@{}", proxy.address));
    let script = format!(
        "{VIA}; via -p {}; via -p other.test >/dev/null; env | grep hidden; curl -s {}",
        far.address, proxy.address
    );
    f.sh(&["--allow-host", &far.address], &script).exits(7).prints("far");
    assert_eq!(proxy.lines(), [format!("CONNECT {}", far.address)]);
    assert_eq!(
        f.denials(),
        [format!("network {} 1", proxy.address), "network other.test:80 1".into()]
    );
}

#[test]
fn a_bad_rule_is_refused() {
    let f = Fixture::new();
    f.sh(&["--allow-host", "https://a.test"], "true").refuses("invalid_arguments", "it is a URL");
    f.sh(&["--allow-host", "a.test", "--network", "none"], "true")
        .refuses("invalid_arguments", "allowlist");
    f.write("ws/p.toml", "allow_hosts = ['a.test:http']");
    f.sh(&["--policy", "p.toml"], "true").refuses("invalid_policy", "its port");
}

#[test]
fn a_shell_reaches_the_proxy_an_allowed_port_and_its_own_server_and_no_other() {
    let (allowed, other) = (Peer::saying("yes"), Peer::saying("no"));
    let script = format!(
        "reach() {{ error=$( (: <>/dev/$1) 2>&1) && echo ok || echo ${{error##*: }}; }}; read own < <(exec {} scripted-model)
         for port in ${{HTTP_PROXY##*:}} {} ${{own##*:}} {}; do reach tcp/127.0.0.1/$port; done; reach udp/127.0.0.1/$port",
        crate::support::tools::stockade().display(),
        allowed.port,
        other.port
    );
    Fixture::new()
        .sh(&["--allow-host", &allowed.address], &script)
        .prints("ok\nok\nok\nPermission denied\nPermission denied");
}

#[test]
fn another_host_is_never_dialled_directly_even_if_it_is_allowed() {
    // The namespace has only loopback, so the open run shows what the kernel would have said.
    let mut f = Fixture::new();
    f.through =
        ["unshare", "-rn", "sh", "-c", "probe loopback; exec \"$@\"", "sh"].map(Into::into).into();
    let script = "attempt(lambda: socket().connect(('192.0.2.1', 80)))";
    python(&f, &["-q"], script).prints("ENETUNREACH");
    python(&f, &["--allow-host", "192.0.2.1"], script).prints("EACCES");
    assert_eq!(f.denials(), ["network 192.0.2.1:80 1"]);
}
