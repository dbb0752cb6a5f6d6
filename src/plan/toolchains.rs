//! Finds the command, and the read grants that let it and the programs on PATH run
//! wherever they are installed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::base::DEFAULTS;
use super::private_files;
use super::trust::Trust;
use crate::contract::path::covers;
use crate::error::{Code, Result};
use crate::files::dir;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Enough for a `#!` line, and for the keys at the top of `pyvenv.cfg`.
const HEAD_BYTES: usize = 1024;

/// The parts of an installation prefix that programs need. Credential files lie beside them.
const PREFIX_PARTS: &[&str] = &[
    "bin",
    "sbin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "pyvenv.cfg",
    "ssl",
    "conf",
    "jmods",
];

/// Go keeps its standard library and tools in these.
const GO_PARTS: &[&str] = &["VERSION", "go.env", "api", "misc", "pkg", "src"];

/// Finds `program` as a shell started in `workspace` would.
pub fn find_program(program: &OsStr, search: &OsStr, workspace: &Path) -> Result<PathBuf> {
    let candidates: Vec<PathBuf> = if program.as_bytes().contains(&b'/') {
        vec![workspace.join(program)]
    } else {
        std::env::split_paths(search).map(|dir| workspace.join(dir).join(program)).collect()
    };
    let runs = |path: &&PathBuf| path.is_file() && access(*path, AccessFlags::X_OK).is_ok();
    if let Some(found) = candidates.iter().find(runs) {
        return Ok(found.clone());
    }
    Err(match candidates.iter().find(|path| !program.is_empty() && path.exists()) {
        Some(path) => Code::CommandNotExecutable.error(
            format!("{} is not an executable file", path.display()),
            "Check its permissions.",
        ),
        None => Code::CommandNotFound.error(
            format!("`{}` was not found", program.display()),
            "Install it, add its directory to PATH, or give its path.",
        ),
    })
}

pub struct Toolchains<'a> {
    trust: &'a Trust<'a>,
    pub reads: BTreeSet<PathBuf>,
    /// The directories above each `bin` that was granted, which may hold a tool's settings.
    pub prefixes: BTreeSet<PathBuf>,
}

impl<'a> Toolchains<'a> {
    pub fn none(trust: &'a Trust) -> Self {
        Self { trust, reads: BTreeSet::new(), prefixes: BTreeSet::new() }
    }

    /// The installs of `program` and of what is on the PATH `search`.
    pub fn find(trust: &'a Trust, search: &OsStr, program: &Path) -> Self {
        let mut found = Self::none(trust);
        for path in DEFAULTS.path_env.iter().filter_map(|variable| trust.host.dir(variable)) {
            found.read(&path);
        }
        for dir in std::env::split_paths(search).filter(|dir| dir.is_absolute()) {
            found.path_entry(&dir);
        }
        found.command(program);
        found
    }

    /// Whether `path` is readable in every run.
    pub fn is_system(&self, path: &Path) -> bool {
        let in_home = covers(&self.trust.host.home, path) && self.trust.host.home != Path::new("/");
        !in_home
            && DEFAULTS.read.iter().any(|root| covers(root, path))
            && !private_files::may_be_withheld(path)
    }

    pub fn read(&mut self, path: &Path) {
        if let Some(real) = self.trust.derive(path)
            && !self.is_system(&real)
        {
            self.reads.insert(real);
        }
    }

    /// A directory on PATH, its prefix, and the installs that its links point into.
    fn path_entry(&mut self, dir: &Path) {
        let Some(dir) = self.trust.derive(dir) else { return };
        if self.is_system(&dir) || self.trust.is_writable(&dir) {
            return;
        }
        self.bin_dir(&dir);
        for entry in dir::entries(&dir) {
            // A link to a neighbour leads nowhere new.
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            if is_link && fs::read_link(entry.path()).is_ok_and(|to| to.components().count() > 1) {
                self.install_of(&entry.path());
            }
        }
    }

    fn bin_dir(&mut self, dir: &Path) {
        if !self.reads.insert(dir.to_owned()) {
            return;
        }
        self.packages(dir);
        let is_bin = dir.ends_with("bin") || dir.ends_with("sbin");
        if !is_bin {
            return;
        }
        let Some(prefix) = dir.parent() else { return };
        self.prefixes.insert(prefix.to_owned());
        // In `~` and `~/.local`, `share` holds every program's data, logins included.
        let parts = if self.trust.is_shared(prefix) { &["lib", "libexec"] } else { PREFIX_PARTS };
        let go = if prefix.join("pkg/tool").is_dir() { GO_PARTS } else { &[] };
        for part in parts.iter().chain(go) {
            self.read(&prefix.join(part));
        }
        if let Some(base) = venv_base(prefix).and_then(|base| self.trust.derive(&base)) {
            self.path_entry(&base);
        }
    }

    /// A Node package finds its dependencies anywhere in the outermost `node_modules`.
    fn packages(&mut self, path: &Path) {
        if let Some(modules) = path.ancestors().filter(|dir| dir.ends_with("node_modules")).last() {
            self.read(modules);
        }
    }

    /// What the program at `path` needs of the tree that it is installed in.
    pub fn install_of(&mut self, path: &Path) -> Option<PathBuf> {
        let real = self.trust.derive(path).filter(|real| real.is_file())?;
        if self.is_system(&real) {
            return Some(real);
        }
        self.reads.insert(real.clone());
        if self.trust.is_writable(&real) {
            return None;
        }
        self.packages(&real);
        let dir = real.parent()?;
        if dir.ends_with("bin") && !self.trust.is_shared(dir) {
            self.bin_dir(dir);
        }
        self.read(&dir.join("node_modules"));
        Some(real)
    }

    /// The command itself and, if it is a script, its interpreter.
    fn command(&mut self, path: &Path) {
        if let Some(real) = self.install_of(path) {
            self.interpreter(&real);
        }
    }

    /// The install of the program that the `#!` line of `script` names.
    pub fn interpreter(&mut self, script: &Path) {
        if let Some(interpreter) = interpreter_of(script) {
            // A virtual environment's interpreter is a link to one elsewhere, and both are needed.
            self.path_entry(interpreter.parent().unwrap_or(&interpreter));
            self.install_of(&interpreter);
        }
    }
}

/// The `bin` directory of the Python that a virtual environment was made from.
fn venv_base(prefix: &Path) -> Option<PathBuf> {
    let config = head(&prefix.join("pyvenv.cfg"))?;
    let mut pairs = config.lines().filter_map(|line| line.split_once('='));
    let (_, home) = pairs.find(|(key, _)| key.trim() == "home")?;
    Some(PathBuf::from(home.trim())).filter(|home| home.is_absolute())
}

pub fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let head = head(script)?;
    let word = head.strip_prefix("#!")?.lines().next()?.split_whitespace().next()?;
    Some(PathBuf::from(word)).filter(|path| path.is_absolute())
}

fn head(path: &Path) -> Option<String> {
    // Opening a FIFO would wait for its writer.
    if !path.is_file() {
        return None;
    }
    let mut bytes = Vec::with_capacity(HEAD_BYTES);
    File::open(path).ok()?.take(HEAD_BYTES as u64).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
