//! Loopback servers that demand a credential: git over HTTPS and ssh, and files as a registry has them.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{BASIC, PROGRAMS, SECRET};
use crate::support::Fixture;
use crate::support::peer::{Duplex, Identity, Peer, Request, reply};

pub const NEW_TOKEN: &str = "bmV3LXRva2Vu";

pub fn has_secret(request: &Request) -> bool {
    [SECRET, BASIC].contains(&request.header("authorization").rsplit(' ').next().unwrap())
}

/// The requests that came with the credential.
pub fn authorized(peer: &Peer) -> Vec<String> {
    peer.requests().into_iter().filter(has_secret).map(|request| request.line).collect()
}

/// `answer` gets only the requests that have the credential. `ca.pem` makes a client trust the server.
pub fn guarded(
    f: &Fixture,
    answer: impl Fn(&Request, &mut dyn Duplex) -> io::Result<()> + Send + Sync + 'static,
) -> Peer {
    static IDENTITY: LazyLock<Identity> = LazyLock::new(|| {
        Identity::of_all(&["127.0.0.1", "api.github.com", "git.example.test"], true)
    });
    f.write("ca.pem", &IDENTITY.trust);
    Peer::tls(&IDENTITY, move |request, out| {
        if has_secret(request) || request.header("authorization").ends_with(NEW_TOKEN) {
            return answer(request, out);
        }
        reply(out, "401 Unauthorized\r\nwww-authenticate: Basic realm=\"test\"", "")
    })
}

/// Serves the files under `outside/www`.
pub fn registry(f: &Fixture) -> Peer {
    let root = f.path("outside/www");
    guarded(f, move |request, out| {
        let path =
            request.line.split([' ', '?']).nth(1).unwrap().replace("%2f", "/").replace("%2F", "/");
        let mut file = root.join(&path[1..]);
        let mut kind = "application/octet-stream";
        for (name, its_kind) in [("index.html", "text/html"), ("index.json", "application/json")] {
            if file.join(name).exists() {
                (file, kind) = (file.join(name), its_kind);
            }
        }
        let Ok(content) = std::fs::read(file) else { return reply(out, "404 Not Found", "") };
        let head = format!("200 OK\r\ncontent-type: {kind}\r\ncontent-length: {}", content.len());
        reply(out, &head, if request.line.starts_with("HEAD") { &[][..] } else { &content })
    })
}

/// Makes `outside/git/own.git` and `other.git`, each with the workspace's `main`.
fn make_repositories(f: &Fixture) {
    f.host("for name in own other; do git clone -q --bare . ../outside/git/$name.git; done");
}

/// Serves those with `git http-backend` and as Git LFS does. `/moved.git` redirects to the other one.
pub fn git_over_https(f: &Fixture) -> Peer {
    make_repositories(f);
    let root = f.path("outside/git");
    guarded(f, move |request, out| {
        let (method, target) = request.line.split_once(' ').unwrap();
        if let Some(rest) = target.strip_prefix("/moved.git") {
            return reply(out, &format!("302 Found\r\nlocation: /other.git{rest}"), "");
        } else if target.contains("/info/lfs/") {
            return lfs(&root, request, out);
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let mut backend = Command::new("git");
        backend.arg("http-backend").env_clear().env("GIT_PROJECT_ROOT", &root).envs([
            ("PATH", "/usr/bin:/bin"),
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "user"),
            ("REQUEST_METHOD", method),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", request.header("content-type")),
            ("HTTP_CONTENT_ENCODING", request.header("content-encoding")),
            ("GIT_PROTOCOL", request.header("git-protocol")),
        ]);
        let mut backend = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        backend.stdin.take().unwrap().write_all(&request.body)?;
        out.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n")?;
        out.write_all(&backend.wait_with_output()?.stdout)
    })
}

/// As GitLab does, it gives out a new token for the transfer.
fn lfs(root: &Path, request: &Request, out: &mut dyn Duplex) -> io::Result<()> {
    let file = root.join(request.line.rsplit('/').next().unwrap());
    if request.line.starts_with("PUT") {
        return std::fs::write(file, &request.body).and(reply(out, "200 OK", ""));
    } else if request.line.starts_with("GET") {
        return reply(out, "200 OK", std::fs::read(file)?);
    } else if !request.line.ends_with("/batch") {
        return reply(out, "404 Not Found", "");
    }
    let mut batch: Value = serde_json::from_slice(&request.body)?;
    let operation = batch["operation"].as_str().unwrap().to_owned();
    for object in batch["objects"].as_array_mut().unwrap() {
        let (host, oid) = (request.header("host"), object["oid"].as_str().unwrap());
        let href = format!("https://{host}/own.git/info/lfs/objects/{oid}");
        let header = json!({"Authorization": format!("Basic {NEW_TOKEN}")});
        object["actions"] = json!({&operation: {"href": href, "header": header}});
    }
    reply(out, "200 OK\r\ncontent-type: application/vnd.git-lfs+json", batch.to_string())
}

/// Serves them with OpenSSH's server, to the key `~/.ssh/id` only. Returns the start of their URLs.
/// ssh finds its files through the password database, so git's settings must name `~/.ssh/config`.
pub fn git_over_ssh(f: &Fixture) -> String {
    make_repositories(f);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, root) = (listener.local_addr().unwrap().port(), f.root.display());
    f.host(&format!(
        "cd ..; mkdir -p .ssh; for key in .ssh/id outside/host; do ssh-keygen -qt ed25519 -N '' -f $key; done
         echo \"[127.0.0.1]:{port} $(cat outside/host.pub)\" >.ssh/known"
    ));
    f.write(
        ".ssh/config",
        format!(
            "Host forge\nHostName 127.0.0.1\nHost *\nIdentityFile {root}/.ssh/id\nIdentitiesOnly yes\n\
             UserKnownHostsFile {root}/.ssh/known\nGlobalKnownHostsFile /dev/null\nPort {port}\n"
        ),
    );
    f.write("outside/passwd", format!("git:x:1000:1000::{root}/outside:/bin/sh\n"));
    f.write(
        "outside/sshd",
        format!(
            "HostKey {root}/outside/host\nAuthorizedKeysFile {root}/.ssh/id.pub\nStrictModes no\n\
             AcceptEnv GIT_PROTOCOL\nSetEnv PATH=/usr/bin:/bin\nPidFile none\n"
        ),
    );
    // In namespaces of its own, so that it needs no account and no directory of this host's.
    let script = format!(
        "mount --bind {root}/outside/passwd /etc/passwd && \
         exec unshare --map-user=1000 --map-group=1000 {PROGRAMS}/sshd -i -f {root}/outside/sshd -E {root}/outside/log"
    );
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut server = Command::new("unshare");
            server.args(["-rm", "sh", "-c", &script]).env_clear().env("PATH", "/usr/bin:/bin");
            server.stdin(OwnedFd::from(socket.try_clone().unwrap())).stdout(OwnedFd::from(socket));
            std::thread::spawn(move || server.status());
        }
    });
    format!("git@forge:{root}/outside/git")
}
