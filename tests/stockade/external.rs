//! The default network: other hosts and the run's own servers, but not this host's other services.

use std::io::ErrorKind;

use serde_json::json;

use crate::support::peer::Peer;
use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, Out, Running, Who};

/// Docker's default profile, under which the broker cannot copy the agent's sockets.
const DOCKER: &[&str] = &["probe", "deny", "pidfd_getfd=1", "--"];
/// Has the supervisor take the kernel for one whose Landlock does not govern TCP.
const OLD_KERNEL: &[&str] =
    &["strace", "-o", "/dev/null", "-e", "inject=landlock_create_ruleset:retval=3:when=1"];

/// The broker has its own way to hold the fence on each of these.
fn kinds_of_host() -> [Vec<&'static str>; 4] {
    [vec![], DOCKER.into(), OLD_KERNEL.into(), [DOCKER, OLD_KERNEL].concat()]
}

/// See `external/world.sh`.
fn world(kind_of_host: &[&str]) -> Fixture {
    let mut f = Fixture::new();
    f.write("outside/world.sh", include_str!("external/world.sh"));
    f.write("outside/servers.py", include_str!("external/servers.py"));
    let script = f.at("outside/world.sh");
    let enter = ["unshare", "-rnpf", "--kill-child", "--mount-proc", "bash", &script];
    f.through = [&enter, kind_of_host].concat().into_iter().map(Into::into).collect();
    f
}

fn python(f: &Fixture, options: &[&str], script: &str) -> Out {
    let prelude = "import errno, os, threading\nfrom socket import *\n\
        def attempt(act):\n try: print(act())\n except OSError as e: print(errno.errorcode[e.errno])\n\
        def hear(*hosts, **how):\n for host in hosts: attempt(lambda: create_connection((host, 7000), **how).recv(9).decode())\n";
    let script = format!("{prelude}{script}");
    f.run(
        &[&["run", "-q", "--timeout", "120s"], options, &["--", "python3", "-c", &script]].concat(),
    )
}

fn reach(peer: &Peer) -> String {
    format!(": <>/dev/tcp/127.0.0.1/{}", peer.port)
}

#[test]
fn a_service_of_the_users_has_to_be_asked_for_and_the_refusal_says_how() {
    let (asked, other) = (Peer::saying("yes"), Peer::saying("no"));
    let f = Fixture::of(Who::User);
    f.run(&["run", "--", "curl", "-s", &other.url])
        .exits(7)
        .says(&format!("network {}", other.address))
        .says(&format!("`--allow-local {}`", other.port));
    assert_eq!(f.receipt()["network"]["mode"], "external");
    let suggested = f.run(&["suggest"]).ok().stdout;

    let port = asked.port.to_string();
    for mode in ["external", "allowlist", "none"] {
        let options = ["--network", mode, "--allow-local", &port];
        table(&f, &options, &[(&reach(&asked), Works), (&reach(&other), DENIED)]);
        let network = &f.receipt()["network"];
        assert_eq!((&network["mode"], &network["allowed_local"]), (&json!(mode), &json!([port])));
    }
    let by_proxy = format!("curl -s --noproxy '' -x $HTTP_PROXY localhost:{port}");
    f.sh(&["--network", "none", "--allow-local", &port], &by_proxy).prints("yes");
    assert!(other.requests().is_empty());

    f.write("suggested.toml", suggested);
    let rows = [(&*reach(&other), Works), (&*reach(&asked), DENIED)];
    table(&f, &["--policy", &f.at("suggested.toml")], &rows);
    f.write("numbers.toml", format!("allow_local = [{}]", other.port));
    table(&f, &["--policy", &f.at("numbers.toml")], &rows);
    table(&f, &["--network", "open"], &[(&reach(&other), Works), (&reach(&asked), Works)]);
}

#[test]
fn other_hosts_answer_and_this_one_does_not_under_any_of_its_addresses() {
    let script = "hear('192.168.77.2', '::ffff:192.168.77.2', 'fd77::2', '203.0.113.9', 'far.test')
hear('127.0.0.1', '127.8.8.8', '0.0.0.0', '::1', '::', '::ffff:127.0.0.1', '::ffff:0.0.0.0')
hear('192.168.77.1', '192.168.77.11', '::ffff:192.168.77.1', 'fd77::1', '10.77.3.4')
hear('0.0.0.0', source_address=('192.168.77.1', 0)); hear('127.0.0.1', timeout=60)";
    let heard = |near: &str| format!("{}{}", "far\n".repeat(5), [near; 14].join("\n"));
    python(&world(&[]), &["--network", "open"], script).prints(&heard("near"));
    for kind in kinds_of_host() {
        python(&world(&kind), &[], script).prints(&heard("EACCES"));
    }
}

#[test]
fn an_address_that_is_asked_for_opens_only_itself_in_every_mode() {
    let script = "hear('192.168.77.1', 'fd77::1', '192.168.77.11', '127.0.0.1', '192.168.77.2')";
    let asked = ["--allow-local", "192.168.77.1:7000", "--allow-local", "[fd77::1]:7000"];
    for kind in [&[], DOCKER] {
        let f = world(kind);
        python(&f, &asked, script).prints("near\nnear\nEACCES\nEACCES\nfar");
        python(&f, &[&asked[..], &["--network", "none"]].concat(), script)
            .prints("near\nnear\nEACCES\nEACCES\nEACCES");
    }
    python(&world(&[]), &["--network", "none", "--allow-local", "192.168.77.2:7000"], "")
        .refuses("invalid_arguments", "--allow-host");
}

#[test]
fn a_programs_own_sockets_work_as_they_do_bare() {
    let script = include_str!("external/ordinary.py");
    python(&world(&[]), &["--enforcement", "none"], script).prints("ok");
    for kind in kinds_of_host() {
        let f = world(&kind);
        python(&f, &[], script).prints("ok");
        assert_eq!(f.denials(), [""; 0]);
        let abi = f.receipt()["enforcement"]["landlock_abi"].clone();
        assert!(abi == 3 || !kind.contains(&"strace"), "{abi}");
    }
}

#[test]
fn the_resolver_answers_over_tcp_too() {
    let f = world(&[]);
    let options = ["--env", "RES_OPTIONS=use-vc"];
    python(&f, &options, "print(gethostbyname('far.test')); hear('127.0.0.53')")
        .prints("203.0.113.9\nEACCES");
    assert_eq!(f.receipt()["network"]["derived_local"], json!(["127.0.0.53:53"]));
}

/// There are more of them than the broker can have threads.
#[test]
fn connections_to_a_slow_host_delay_nothing_else() {
    let script = "
def wait(): print(socket().connect_ex(('192.168.77.9', 80)), flush=True)
for _ in range(400): threading.Thread(target=wait, daemon=True).start()
while open('/proc/net/tcp').read().count(' 094DA8C0:0050 02 ') < 400: pass
open('file', 'w').close(); hear('192.168.77.2')
os.mkfifo('fifo'); threading.Thread(target=lambda: open('fifo').close()).start(); open('fifo', 'w')";
    for kind in [&[], DOCKER] {
        python(&world(kind), &[], script).prints("far").ok();
    }
}

#[test]
fn no_other_way_to_connect_reaches_this_host() {
    let script = "to = ('127.0.0.1', 7000)
attempt(lambda: socket().sendto(b'x', MSG_FASTOPEN, to))
attempt(lambda: socket(AF_INET, SOCK_STREAM, 262))
attempt(lambda: socket(AF_INET, SOCK_STREAM, IPPROTO_SCTP))
attempt(lambda: socket(AF_INET, SOCK_SEQPACKET))
attempt(lambda: socket(43, SOCK_STREAM))
squatter = socket(); attempt(squatter.listen); hear('127.0.0.1', '192.168.77.2')";
    python(&world(&[]), &[], script)
        .prints("ENOTSUP\nEPROTONOSUPPORT\nEACCES\nEACCES\nEACCES\nNone\nEACCES\nfar");
}

#[test]
fn a_process_that_hides_its_arguments_is_refused_and_the_receipt_says_why() {
    let service = Peer::saying("yes");
    let f = Fixture::of(Who::User);
    // A program that its user cannot read is not dumpable.
    f.host("install -m 111 $(python3 -c 'import sys; print(sys.executable)') unreadable");
    let connect =
        format!("-Bc 'import socket; socket.socket().connect((\"127.0.0.1\", {}))'", service.port);
    let rows =
        [(&*format!("python3 {connect}"), Works), (&*format!("./unreadable {connect}"), DENIED)];
    table(&f, &["--allow-local", &service.address], &rows);
    assert_eq!(f.denials(), ["unknown (a process that cannot be inspected) 1"]);
}

#[test]
fn sharing_a_services_port_does_not_make_it_the_runs_own() {
    let f = Fixture::new();
    let script = "from socket import *
own = create_server(('127.0.0.1', 0), reuse_port=True); at = own.getsockname()
print(socket().connect_ex(at), at[1], sep='\\n', flush=True); input(); socket().connect(at)";
    let mut run = f.start(&["-q", "python3", "-c", script]);
    assert_eq!(run.line(), "0");
    let join = format!(
        "import socket; s = socket.create_server(('127.0.0.1', {}), reuse_port=True); print(flush=True); input()",
        run.line()
    );
    let mut service = Running::of(f.program(&["python3", "-c", &join]));
    service.line();
    run.send("\n");
    run.finish().says("PermissionError");
}

#[test]
fn a_service_that_takes_only_ipv6_leaves_the_port_to_the_runs_ipv4_server() {
    let mut f = Fixture::new();
    let service = "import socket, sys, subprocess
subprocess.run(['ip', 'link', 'set', 'lo', 'up'], check=True)
only = socket.create_server(('::', 7000), family=socket.AF_INET6)
both = socket.create_server(('::', 7001), family=socket.AF_INET6, dualstack_ipv6=True)
sys.exit(subprocess.run(sys.argv[1:]).returncode)";
    f.through = ["unshare", "-rn", "python3", "-c", service].map(Into::into).into();
    let script = "reach = lambda *to: attempt(lambda: create_connection(to) and 'reached')
reach('127.0.0.1', 7000); own = create_server(('127.0.0.1', 7000))
reach('127.0.0.1', 7000); reach('::1', 7000); reach('127.0.0.1', 7001)";
    python(&f, &[], script).prints("ECONNREFUSED\nreached\nEACCES\nEACCES");
}

#[test]
fn swapping_a_tcp_socket_in_under_another_connect_wins_nothing() {
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    other.set_nonblocking(true).unwrap();
    let script = format!(
        "tcp, udp, slot = socket(), socket(type=SOCK_DGRAM), socket()
def flip():
  while True: os.dup2(udp.fileno(), slot.fileno()); os.dup2(tcp.fileno(), slot.fileno())
threading.Thread(target=flip, daemon=True).start()
seen, to = set(), ('127.0.0.1', {})
while not {{0, errno.EACCES}} <= seen: seen |= {{slot.connect_ex(to) for _ in range(1000)}}
print('both')",
        other.local_addr().unwrap().port()
    );
    for kind in kinds_of_host() {
        let mut f = Fixture::new();
        f.through = kind.into_iter().map(Into::into).collect();
        python(&f, &[], &script).prints("both");
    }
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn what_the_users_own_settings_name_is_in_reach_and_what_the_workspace_names_is_not() {
    let named = [(); 7].map(|()| Peer::saying("yes"));
    let [model, proxy, mcp, own_project, argument, npm, cargo] = &named;
    let other = Peer::saying("no");
    let mut f = Fixture::with_endpoint(&model.url);
    f.set("ALL_PROXY", format!("socks5h://localhost:{}", proxy.port));
    f.set("NO_PROXY", &other.address);
    let servers = |peer: &Peer| json!({"mcpServers": {"a": {"type": "http", "url": peer.url}}});
    let mut settings = servers(mcp);
    settings["projects"] = json!({f.at("ws"): servers(own_project), "/elsewhere": servers(&other)});
    f.write("home/.claude.json", settings.to_string());
    f.write("home/.npmrc", format!("; registry={}\n@a:registry={}/\n", other.url, npm.url));
    f.write("home/.cargo/config.toml", format!("registries.a.index = 'sparse+{}/'", cargo.url));
    f.write("ws/.mcp.json", servers(&other).to_string());
    f.write("ws/.npmrc", format!("registry={}", other.url));
    f.write("ws/pip.conf", format!("index-url = {}", other.url));
    f.link("home/.pip/pip.conf", &f.at("ws/pip.conf"));

    let mut script: Vec<_> = named.iter().map(|peer| reach(peer) + " && echo ok").collect();
    script.push(format!("({}) 2>&1 | grep -om1 'Permission denied'", reach(&other)));
    f.install_agent(&script.join("\n"));
    let (given, prompt) = (servers(argument).to_string(), servers(&other).to_string());
    f.run(&["claude", "--mcp-config", &given, "--mcp-config", ".mcp.json", "-p", &prompt])
        .prints(&format!("{}Permission denied", "ok\n".repeat(named.len())));

    let rows = [(&*reach(proxy), Works), (&*reach(npm), DENIED)];
    table(&f, &["--policy", "ci", "--network", "external"], &rows);
}

#[test]
fn codex_reaches_the_local_model_that_it_was_told_to_use() {
    let (model, server) = (Peer::saying("model "), Peer::saying("server"));
    let mut f = Fixture::new();
    let (model_url, server_url) = (&model.url, &server.url);
    f.script("bin/codex", &format!("curl -sf {model_url}; curl -sf {server_url}; true"));
    f.set("CODEX_OSS_PORT", model.port.to_string());
    let mcp = format!("mcp_servers.a.url={server_url}/mcp");
    // With no option, the network is `none`, as in Codex's own sandbox.
    for options in [&[][..], &["--network", "external"], &["--allow-host", "a.test"]] {
        let call = [options, &["codex", "exec"]].concat();
        f.run(&call).ok().prints("");
        f.run(&[&call[..], &["--oss"]].concat()).ok().prints("model");
        assert!(f.receipt()["network"]["derived_local"].to_string().contains("11434"));
    }
    for options in [&[][..], &["--network", "external"]] {
        f.run(&[options, &["codex", "exec", "-c", &mcp]].concat()).ok().prints("server");
    }
}

#[test]
fn without_the_broker_the_network_is_open_and_the_receipt_says_so() {
    let service = Peer::saying("yes");
    let f = Fixture::new();
    for mode in ["landlock", "none"] {
        table(&f, &["--enforcement", mode], &[(&reach(&service), Works)]);
        let receipt = f.receipt();
        assert_eq!(receipt["network"], json!({"mode": "open", "allowed_hosts": []}));
        assert!(receipt["enforcement"]["not_enforced"].to_string().contains("local_services"));
        f.sh(&["--enforcement", mode, "--network", "external"], "true")
            .refuses("enforcement_unavailable", "--network open");
    }
    table(&f, &[], &[("true", Works), (&reach(&service), DENIED)]);
    assert!(!f.receipt()["enforcement"]["not_enforced"].to_string().contains("local_services"));
}

#[test]
fn a_service_that_is_not_a_port_or_an_address_with_one_is_refused() {
    let f = Fixture::new();
    for bad in ["0", "65536", "http", "127.0.0.1", "::1", "db.test:5432", "10.0.0.0/8:80", ""] {
        f.sh(&["--allow-local", bad], "true").refuses("invalid_arguments", "--allow-local");
    }
    f.write("ws/p.toml", "allow_local = [-1]");
    f.sh(&["--policy", "p.toml"], "true").refuses("invalid_policy", "allow_local");
}
