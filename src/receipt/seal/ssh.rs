//! Makes and checks SSH signatures with `ssh-keygen`. It runs unconfined, so it is never looked for
//! on PATH, which may lead into a workspace, and it gets no variable that names a program.

use std::ffi::OsStr;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use nix::poll::{PollFd, PollFlags, poll};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::error::{Code, Result};
use stockade_keeper::sys;

const NAMESPACE: &str = "stockade-receipt";
const PLACES: [&str; 4] = ["/usr/bin", "/bin", "/usr/local/bin", "/run/current-system/sw/bin"];
/// Time enough to touch a hardware key.
const TIMEOUT_MS: u16 = 60_000;

/// A public key, in SSH's wire form.
#[derive(Clone, PartialEq)]
pub struct PublicKey(Vec<u8>);

/// The string at the start of `bytes`, which opens with its length.
fn string(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.get(..u32::from_be_bytes(*length) as usize)
}

impl PublicKey {
    /// The key that a signature claims.
    pub fn of(signature: &str) -> Option<Self> {
        let body: String = signature.lines().filter(|line| !line.starts_with('-')).collect();
        let blob = BASE64_STANDARD.decode(body).ok()?;
        string(blob.strip_prefix(b"SSHSIG\0\0\0\x01")?).map(|key| Self(key.to_vec()))
    }

    pub fn fingerprint(&self) -> String {
        format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(&self.0)))
    }

    pub fn to_file(&self) -> io::Result<NamedTempFile> {
        let kind = String::from_utf8_lossy(string(&self.0).unwrap_or_default());
        holding(format!("{kind} {}\n", BASE64_STANDARD.encode(&self.0)).as_bytes())
    }
}

fn holding(bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(bytes).and_then(|()| file.rewind()).map(|()| file)
}

pub struct Keygen(pub PathBuf);

impl Keygen {
    pub fn find() -> Result<Self> {
        let found =
            PLACES.iter().find_map(|dir| Path::new(dir).join("ssh-keygen").canonicalize().ok());
        found.map(Self).ok_or_else(|| {
            let what = format!("there is no ssh-keygen in {}", PLACES.join(", "));
            Code::SigningFailed.error(what, "Install OpenSSH's client, 8.2 or later.")
        })
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(&self.0);
        // A passphrase is never asked for: the run's end may be unattended.
        command.env_clear().env("SSH_ASKPASS_REQUIRE", "force").env("SSH_ASKPASS", "/bin/false");
        command.current_dir("/").args(["-Y", action, "-n", NAMESPACE]);
        command
    }

    /// `agent` is the socket of an SSH agent that may hold the key.
    pub fn sign(&self, key: &Path, agent: Option<&OsStr>, message: &[u8]) -> io::Result<String> {
        let agent = agent.map(|socket| ("SSH_AUTH_SOCK", socket));
        run(self.command("sign").envs(agent).arg("-f").arg(key), message)
    }

    /// Whether `signature` is of `message`, by the key that it claims.
    pub fn check(&self, signature: &str, message: &[u8]) -> io::Result<()> {
        let signature = holding(signature.as_bytes())?;
        run(self.command("check-novalidate").arg("-s").arg(signature.path()), message).map(drop)
    }

    /// Whom an allowed-signers file takes to have signed `message`.
    pub fn principal(&self, signers: &str, signature: &str, message: &[u8]) -> io::Result<String> {
        let (signers, signature) = (holding(signers.as_bytes())?, holding(signature.as_bytes())?);
        let command = |action| {
            let mut command = self.command(action);
            command.arg("-f").arg(signers.path()).arg("-s").arg(signature.path());
            command
        };
        let named = run(&mut command("find-principals"), b"")?;
        let holds = |name: &&str| run(command("verify").args(["-I", name]), message).is_ok();
        let principal = named.lines().find(holds).map(Into::into);
        principal.ok_or_else(|| io::Error::other("the key may not sign receipts"))
    }
}

/// Returns what the program printed. A failure holds what it complained of.
fn run(command: &mut Command, input: &[u8]) -> io::Result<String> {
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all(input).and_then(|()| stdin.rewind())?;
    let mut child = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let has_ended = child.stdout.as_ref().is_some_and(|pipe| {
        let mut hang_up = [PollFd::new(pipe.as_fd(), PollFlags::empty())];
        sys::retry(|| poll(&mut hang_up, TIMEOUT_MS)) == Ok(1)
    });
    if !has_ended {
        child.kill().and_then(|()| child.wait())?;
        return Err(io::Error::other("ssh-keygen took over a minute"));
    }
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(said.trim().lines().next_back().unwrap_or("ssh-keygen failed").to_owned()))
}
