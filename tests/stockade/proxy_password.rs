//! The password of the caller's proxy stays in the supervisor, and the proxy still serves the agent.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use serde_json::json;

use crate::support::Fixture;
use crate::support::peer::Peer;

const PASSWORD: &str = "hidden";
/// `me:hidden@`, as a proxy receives it.
const BASIC: &str = "Basic bWU6aGlkZGVuQA==";
/// Prints wherever the agent finds the password.
const SEARCH: &str =
    "env | grep 'hidde[n]'; grep -rs 'hidde[n]' ~ $TMPDIR /proc/$$/cmdline /proc/$PPID/environ";

fn with_password(scheme: &str, address: &str) -> String {
    format!("{scheme}://me:{PASSWORD}%40@{address}")
}

#[test]
fn the_proxy_gets_its_password_and_the_agent_does_not_in_every_mode() {
    for options in
        [&[][..], &["--network", "open"], &["--network", "none"], &["--enforcement", "landlock"]]
    {
        let far = Peer::saying("tunnelled\n");
        let (tunnels, forwarder) = (Peer::proxy(&far.address, &far), Peer::saying("forwarded"));
        let mut f = Fixture::new();
        f.set("HTTPS_PROXY", with_password("http", &tunnels.address));
        f.set("http_proxy", with_password("http", &forwarder.address));
        let script = format!(
            "{SEARCH}; unset NO_PROXY no_proxy; curl -sp -x $HTTPS_PROXY {0}; curl -s {0}
             curl -sX TRACE {0} >/dev/null",
            far.address
        );
        f.sh(&[options, &["--allow-local", &far.address]].concat(), &script)
            .prints("tunnelled\nforwarded");
        assert_eq!(tunnels.headers("proxy-authorization"), [BASIC]);
        assert_eq!(forwarder.headers("proxy-authorization"), [BASIC]);
        assert_eq!(far.headers("proxy-authorization"), [""]);
        f.assert_no_file_holds("state", &format!("{PASSWORD}%40"));
    }
}

#[test]
fn nor_does_the_agent_get_one_from_the_clis_settings_or_from_an_option() {
    let proxy = Peer::saying("forwarded");
    let url = with_password("http", &proxy.address);
    let ask = |proxy_url| format!("{SEARCH}; curl -s --noproxy '' -x {proxy_url} {}", proxy.url);
    let f = Fixture::new();
    f.write("home/.claude/settings.json", json!({"env": {"HTTP_PROXY": url}}).to_string());
    f.agent(&[], &ask("$(jq -r .env.HTTP_PROXY ~/.claude/settings.json)")).prints("forwarded");
    f.sh(&["--env", &format!("http_proxy={url}")], &ask("$http_proxy")).prints("forwarded");
    assert_eq!(proxy.headers("proxy-authorization"), [BASIC; 2]);
    f.assert_no_file_holds("state", &format!("{PASSWORD}%40"));
}

#[test]
fn one_in_the_arguments_is_neither_in_the_supervisors_command_line_nor_stored() {
    let proxy = Peer::saying("forwarded");
    let url = with_password("http", &proxy.address);
    let f = Fixture::new();
    let ask = format!(
        "tr '\\0' '\\n' </proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline >supervisor
         {SEARCH}; curl -s --noproxy '' -x ${{other:-$http_proxy}} {}",
        proxy.url
    );
    let from_settings = r#"other=$(grep -ohs 'http://127[0-9.:]*' "${@: -1}" | sort -u | head -1)"#;
    f.script("bin/claude", &format!("{from_settings}; {ask}"));
    f.script("bin/tool", &ask);
    let settings = json!({"env": {"http_proxy": url}}).to_string();
    let (variable, copy) = (format!("http_proxy={url}"), format!("other={url}"));
    for call in [
        &["--env", &variable, "tool"][..],
        &["--env", &variable, "--env", &copy, "tool", &url],
        &["claude", "-p", "--settings", &settings],
    ] {
        f.run(call).prints("forwarded");
        assert!(f.read("ws/supervisor").contains("http://***"), "{call:?}");
        for dir in ["ws", "state"] {
            f.assert_no_file_holds(dir, &format!("{PASSWORD}%40"));
        }
    }
    assert_eq!(proxy.headers("proxy-authorization"), [BASIC; 3]);
}

#[test]
fn the_supervisor_is_no_way_round_to_this_hosts_services() {
    let (asked, other) = (Peer::saying("yes"), Peer::saying("no"));
    let proxy = Peer::proxy(&asked.address, &asked);
    let mut f = Fixture::new();
    f.set("ALL_PROXY", with_password("http", &proxy.address));
    let port = other.port;
    let script = format!(
        "curl -sp {}; for host in 127.0.0.1 localhost 0.0.0.0; do curl -s $host:{port} | grep -o -- '--allow.*'; done",
        asked.address
    );
    let refusal = format!("--allow-local {port}");
    for no_proxy in ["", "*"] {
        f.set("NO_PROXY", no_proxy);
        let script = format!("unset NO_PROXY; {script}");
        f.sh(&["--allow-local", &asked.port.to_string()], &script)
            .prints(&format!("yes{}", [&*refusal; 3].join("\n")));
        assert!(f.denials().iter().all(|denial| denial.contains(&format!(":{port} "))));
        assert!(!f.denials().is_empty());
    }
    assert_eq!(proxy.lines(), [format!("CONNECT {}", asked.address)]);
    assert!(other.requests().is_empty());
}

/// Takes one connection, answers its request itself, and returns the login and the target.
fn serve_socks(listener: &TcpListener) -> io::Result<[String; 3]> {
    fn counted(client: &mut TcpStream, skipped: usize) -> io::Result<String> {
        let mut head = vec![0; skipped + 1];
        client.read_exact(&mut head)?;
        let mut text = vec![0; head[skipped].into()];
        client.read_exact(&mut text).map(|()| String::from_utf8_lossy(&text).into())
    }
    let (mut client, _) = listener.accept()?;
    counted(&mut client, 1)?;
    client.write_all(&[5, 2])?;
    let (user, password) = (counted(&mut client, 1)?, counted(&mut client, 0)?);
    client.write_all(&[1, 0])?;
    let host = counted(&mut client, 4)?;
    client.read_exact(&mut [0; 2])?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    client.read_exact(&mut [0])?;
    client.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nsocks")?;
    let _ = io::copy(&mut client, &mut io::sink());
    Ok([user, password, host])
}

#[test]
fn a_socks_proxy_gets_its_password_too() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut f = Fixture::new();
    f.set("ALL_PROXY", with_password("socks5h", &listener.local_addr().unwrap().to_string()));
    let served = thread::spawn(move || serve_socks(&listener));
    f.sh(&["--network", "open"], &format!("{SEARCH}; curl -s far.localhost")).prints("socks");
    assert_eq!(served.join().unwrap().unwrap(), ["me", "hidden@", "far.localhost"]);
}

#[test]
fn a_proxy_with_no_password_is_left_alone_and_one_that_cannot_be_relayed_refuses_the_launch() {
    let proxy = Peer::saying("forwarded");
    let mut f = Fixture::new();
    f.set("http_proxy", &proxy.url);
    f.sh(&[], "echo $http_proxy; curl -s far.localhost")
        .prints(&format!("{}\nforwarded", proxy.url));
    for url in ["ftp://me:hidden@127.0.0.1:1", "http://me:1/hidden@127.0.0.1:1"] {
        f.set("http_proxy", url);
        let out = f.sh(&[], "env").refuses("invalid_arguments", "proxy");
        assert!(!out.stderr.contains(PASSWORD), "{}", out.stderr);
    }
}
