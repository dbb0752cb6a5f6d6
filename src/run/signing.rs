//! The key of `--sign-key`. A signature means something only if the agent could not have made it,
//! so a key within its reach is refused.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{Code, Error, Result};
use crate::plan::Launch;
use crate::plan::enforcement::Gap;
use crate::plan::explain::explain;
use crate::plan::host::Host;
use crate::plan::trust::Trust;
use crate::receipt::seal::ssh::{Keygen, PublicKey};

const PROBE: &[u8] = b"stockade is trying this key before a run\n";
const CHECK_KEY: &str = "Name an SSH key that only you can read and that has no passphrase, or one that your SSH agent holds.";

pub struct Key {
    keygen: Keygen,
    path: PathBuf,
    ssh_agent: Option<OsString>,
    /// The agent could ask the SSH agent for signatures too.
    shares_ssh_agent: bool,
}

/// A key that has been seen to work.
pub struct Signer {
    key: Key,
    public: PublicKey,
}

fn failure(key: &Path, why: impl Display, remedy: &str) -> Error {
    Code::SigningFailed.error(format!("cannot sign with {}: {why}", key.display()), remedy)
}

impl Key {
    pub fn plan(named: &Path, launch: &Launch, host: &Host) -> Result<Self> {
        let exposed = |why: &str| {
            failure(named, why, "Keep the key outside the workspace and every grant, as in ~/.ssh.")
        };
        let found = named.metadata().map_err(|error| failure(named, error, CHECK_KEY))?;
        let trust = Trust::new(host, &launch.workspace, &launch.contract);
        let path = trust.follow(named).filter(|real| !trust.is_writable(real));
        let path = path.ok_or_else(|| exposed("an agent could read or replace it"))?;
        // Given a public key or a certificate, ssh-keygen turns to the private one beside it.
        let is_public = path.extension().is_some_and(|it| it == "pub")
            && crate::input::read_regular(&path).is_some_and(|it| !it.contains("PRIVATE KEY"));
        let name = path.as_os_str().as_bytes();
        let private = match name.strip_suffix(b"-cert.pub").or(name.strip_suffix(b".pub")) {
            Some(stem) if is_public => OsStr::from_bytes(stem).into(),
            _ => path.clone(),
        };
        if !found.is_file() {
            return Err(failure(named, "it is not a file", CHECK_KEY));
        } else if private.exists() && explain(&launch.terms(), &private, host)?.read {
            return Err(exposed("the agent could read it"));
        } else if private.metadata().is_ok_and(|found| found.nlink() > 1) {
            return Err(exposed("it has another name, by which the agent might read it"));
        }
        let keygen = Keygen::find()?;
        if keygen.0.ancestors().any(|path| trust.is_writable(path)) {
            let why = format!("an agent could replace {}", keygen.0.display());
            return Err(failure(named, why, "Take that write grant away."));
        }
        let socket = host.dir("SSH_AUTH_SOCK").and_then(|socket| socket.canonicalize().ok());
        let shares_ssh_agent = socket.as_ref().is_some_and(|socket| {
            !launch.enforcement.enforces(Gap::HostUnixSockets)
                || trust.is_writable(socket)
                || launch.contract.sockets.iter().any(|granted| socket.starts_with(granted))
        });
        Ok(Self { keygen, path, ssh_agent: socket.map(Into::into), shares_ssh_agent })
    }

    fn sign(&self, message: &[u8]) -> Result<(String, PublicKey)> {
        let signature = self.keygen.sign(&self.path, self.ssh_agent.as_deref(), message);
        let signature = signature.map_err(|error| failure(&self.path, error, CHECK_KEY))?;
        let public = PublicKey::of(&signature);
        Ok((signature, public.ok_or_else(|| failure(&self.path, "no signature came", CHECK_KEY))?))
    }

    /// Signs something that is no receipt, so that a bad key is known before the agent starts.
    pub fn prove(self) -> Result<Signer> {
        let public = self.sign(PROBE)?.1;
        if self.shares_ssh_agent {
            let alone = public.to_file().map_err(|error| failure(&self.path, error, CHECK_KEY))?;
            if self.keygen.sign(alone.path(), self.ssh_agent.as_deref(), PROBE).is_ok() {
                let why = "your SSH agent holds it, and the agent could reach that";
                let remedy = "Use another key, or `full` enforcement without --allow-socket for the SSH agent.";
                return Err(failure(&self.path, why, remedy));
            }
        }
        Ok(Signer { key: self, public })
    }
}

impl Signer {
    pub fn fingerprint(&self) -> String {
        self.public.fingerprint()
    }

    pub fn sign(&self, receipt: &str) -> Result<String> {
        match self.key.sign(receipt.as_bytes())? {
            (signature, public) if public == self.public => Ok(signature),
            _ => Err(failure(&self.key.path, "it became another key during the run", CHECK_KEY)),
        }
    }
}
