//! A throwaway world for one test: a HOME, a workspace, a state directory and a cleared environment.

pub mod model;
pub mod peer;
pub mod pty;
pub mod records;
pub mod service;
pub mod table;
pub mod tools;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde_json::Value;

pub const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    /// Whoever runs the tests.
    Caller,
    /// Root, in a user namespace if the caller is not.
    Root,
    /// The caller, or `nobody` if the caller is root.
    User,
}

pub struct Fixture {
    dir: tempfile::TempDir,
    pub root: PathBuf,
    pub who: Who,
    pub env: Vec<(String, String)>,
    /// A command that stockade is started through.
    pub through: Vec<String>,
}

#[derive(Debug)]
pub struct Out {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Fixture {
    pub fn new() -> Self {
        Self::of(Who::Caller)
    }

    pub fn of(who: Who) -> Self {
        let dir = tempfile::Builder::new().prefix("t").tempdir_in("/tmp").unwrap();
        let root = dir.path().canonicalize().unwrap();
        for name in ["home", "ws", "bin", "outside"] {
            fs::create_dir(root.join(name)).unwrap();
        }
        let mut fixture = Self { dir, root, who, env: Vec::new(), through: Vec::new() };
        fixture.set("HOME", fixture.at("home"));
        fixture.set("STOCKADE_HOME", fixture.at("state"));
        fixture.set(
            "PATH",
            format!("{}:{}:/usr/bin:/bin", fixture.at("bin"), tools::probe_dir().display()),
        );
        fixture
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.env.retain(|(known, _)| known != name);
        self.env.push((name.into(), value.into()));
    }

    pub fn prepend_path(&mut self, dir: &str) {
        let path = self.env.iter().find(|(name, _)| name == "PATH").unwrap().1.clone();
        self.set("PATH", format!("{dir}:{path}"));
    }

    /// Leaves only the fixture's own programs and these on PATH, for a test that needs another to
    /// be missing whatever the machine has installed.
    pub fn limit_path(&mut self, programs: &[&str]) {
        for name in programs {
            let found = self.host(&format!("type -P {name}"));
            self.link(&format!("system/{name}"), found.trim());
        }
        self.set("PATH", format!("{}:{}", self.at("bin"), self.at("system")));
    }

    /// Runs actionlint without shellcheck and pyflakes, which it would use if they were installed.
    pub fn actionlint(&self, files: &[&str]) -> Out {
        let own = concat!(env!("CARGO_MANIFEST_DIR"), "/.tools/conda/bin");
        let mut command = self.program(&["actionlint", "-shellcheck=", "-pyflakes="]);
        command.env("PATH", format!("{own}:{}", std::env::var("PATH").unwrap()));
        command.args(files).output_of()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn at(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn link(&self, name: &str, target: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// Another process writes it: a file that a thread of ours has open cannot be executed.
    pub fn script(&self, name: &str, body: &str) {
        self.write("script", format!("#!/bin/bash\n{body}\n"));
        Command::new("install").args(["-D", &self.at("script"), &self.at(name)]).output_of().ok();
    }

    /// Any program, in the workspace and with the fixture's user and environment.
    pub fn program(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = match (self.who, geteuid().is_root()) {
            (Who::Root, false) => {
                let mut command = Command::new("unshare");
                command.arg("--map-root-user").arg(&words[0]);
                command
            }
            _ => Command::new(&words[0]),
        };
        if self.who == Who::User && geteuid().is_root() {
            Command::new("chown")
                .args(["-hR", &format!("{NOBODY}:{NOBODY}")])
                .arg(&self.root)
                .output_of();
            command.uid(NOBODY).gid(NOBODY);
        }
        command.args(&words[1..]).env_clear().envs(self.env.clone());
        command.current_dir(self.path("ws")).stdin(Stdio::null()).process_group(0);
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let through = self.through.iter().map(OsStr::new);
        self.program(
            &through
                .chain([tools::stockade().as_os_str()])
                .chain(args.iter().map(OsStr::new))
                .collect::<Vec<_>>(),
        )
    }

    pub fn run(&self, args: &[&str]) -> Out {
        self.command(args).output_of()
    }

    /// Runs a shell script confined.
    pub fn sh(&self, options: &[&str], script: &str) -> Out {
        self.run(&[&["run", "-q"], options, &["--", "bash", "-c", script]].concat())
    }

    /// Runs a shell script unconfined, and returns what it printed.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        self.program(&["bash", "-ec", script]).output_of().ok().stdout
    }

    pub fn start(&self, args: &[&str]) -> Running {
        Running::of(self.command(args))
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[args, &["--json"]].concat()).ok().stdout).unwrap()
    }

    #[track_caller]
    pub fn receipt(&self) -> Value {
        self.json(&["show"])
    }

    /// The latest run's refusals, with targets relative to the fixture.
    pub fn denials(&self) -> Vec<String> {
        let denials = listed(&self.receipt(), "denials", &["operation", "target", "count"]);
        denials.iter().map(|denial| denial.replace(&self.at(""), "")).collect()
    }

    /// Asserts that no file under `dir` holds `text`. grep exits 2 if it could not search.
    #[track_caller]
    pub fn assert_no_file_holds(&self, dir: &str, text: &str) {
        self.program(&["grep", "-rlFe", text, &self.at(dir)]).output_of().prints("").exits(1);
    }

    pub fn sessions(&self) -> usize {
        fs::read_dir(self.path("state/sessions")).map_or(0, Iterator::count)
    }

    pub fn deny_calls(&mut self, calls: &[&str]) {
        self.through =
            [&["probe", "deny"], calls, &["--"]].concat().into_iter().map(Into::into).collect();
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("the fixture is kept in {}", self.root.display());
        }
    }
}

pub trait OutputOf {
    fn output_of(&mut self) -> Out;
}

impl OutputOf for Command {
    fn output_of(&mut self) -> Out {
        let output = self.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let code = output.status.code().unwrap_or_else(|| -output.status.signal().unwrap());
        Out { code, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Out {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn prints(self, expected: &str) -> Self {
        assert_eq!(self.stdout.trim_end(), expected, "\nstderr: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, expected: &str) -> Self {
        assert!(self.stderr.contains(expected), "no {expected:?} in: {}", self.stderr);
        self
    }

    /// A coded error that names `detail` and gives a remedy.
    #[track_caller]
    pub fn refuses(self, code: &str, detail: &str) -> Self {
        let error = self.stderr.split_once(&format!("stockade: {code}: ")).map(|(_, error)| error);
        assert!(
            error.is_some_and(|error| error.lines().count() >= 2),
            "no {code} in: {}",
            self.stderr
        );
        self.says(detail).exits(125)
    }
}

/// A child that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn of(mut command: Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Reads both pipes to their end, as a caller would, with standard input still open.
    pub fn finish(mut self) -> Out {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.stdout.read_to_string(&mut stdout).unwrap();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        let status = self.child.wait().unwrap();
        Out { code: status.code().unwrap_or_else(|| -status.signal().unwrap()), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Waits for something that another process does and does not announce.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn is_alive(pid: &str) -> bool {
    assert!(pid.parse::<u32>().is_ok(), "{pid:?} is not a pid");
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Every file under `dir`, relative to it and sorted.
pub fn files_in(dir: impl AsRef<Path>) -> Vec<String> {
    let found = Command::new("find")
        .arg(dir.as_ref())
        .args(["!", "-type", "d", "-printf", "%P\\n"])
        .output_of();
    let mut files: Vec<String> = found.ok().stdout.lines().map(Into::into).collect();
    files.sort();
    files
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// The entries of a receipt's list, each as the values of `fields` joined by spaces.
pub fn listed(receipt: &Value, list: &str, fields: &[&str]) -> Vec<String> {
    let field = |entry: &Value, name: &str| {
        entry[name].as_str().map_or(entry[name].to_string(), Into::into)
    };
    let describe =
        |entry| fields.iter().map(|name| field(entry, name)).collect::<Vec<_>>().join(" ");
    receipt[list].as_array().unwrap().iter().map(describe).collect()
}

pub fn changes(receipt: &Value) -> Vec<String> {
    listed(receipt, "changes", &["kind", "path"])
}

pub fn problem_codes(figures: &Value) -> Vec<&str> {
    figures["evidence"]["problems"]
        .as_array()
        .unwrap()
        .iter()
        .map(|problem| text(&problem["code"]))
        .collect()
}
