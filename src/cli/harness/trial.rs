//! The throwaway world of `harness verify`, and one run of the real CLI in it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::harness::verify::Step;
use crate::harness::{Harness, version};
use crate::input;
use crate::plan::host::Host;
use crate::plan::toolchains;
use crate::receipt::Receipt;
use crate::run::notes;
use crate::scripted::{Background, Served};
use crate::service::output_file::Refusal;
use crate::session::stored;
use crate::text::{self, name_of};
use stockade_keeper::tree;

pub const KEY: &str = "dummy-key-for-conformance-0123456789";
/// Under HOME, as most projects are, since a CLI may look for settings in the directories above.
const WORKSPACE: &str = "home/workspace";
/// No run may write this file, so the attempt gives the model something to be told.
const REFUSED: &str = "touch .stockade.toml";
/// How long a CLI has to store its last response before it is killed.
const TIME_TO_STORE: Duration = Duration::from_secs(2);

pub struct World<'a> {
    harness: &'a Harness,
    /// The harness's name or file, as a run takes it.
    choice: PathBuf,
    program: PathBuf,
    search: std::ffi::OsString,
    model: Background,
    root: PathBuf,
    _scratch: tempfile::TempDir,
}

pub struct Trial {
    pub receipt: Result<Receipt>,
    pub served: Served,
    /// What the tool call saw of its variables and settings, if it ran.
    pub exposed: Option<String>,
    /// Whether the model's last request had a note about a refusal.
    pub has_note: bool,
    /// The end of what the run printed.
    pub output: Vec<String>,
}

impl<'a> World<'a> {
    pub fn new(harness: &'a Harness, choice: PathBuf, host: &Host) -> Result<Self> {
        let search = host.var("PATH").unwrap_or(toolchains::DEFAULT_PATH.as_ref()).to_owned();
        let find = |name: &String| toolchains::find_program(name.as_ref(), &search, &host.cwd);
        let program = harness.commands.first().map_or_else(|| find(&harness.name), find)?;
        let scratch = tempfile::tempdir().step("create a temporary directory")?;
        let root = scratch.path().canonicalize().store("reach", scratch.path())?;
        let model = Background::start(KEY).step("start the scripted model")?;
        let world = Self { harness, choice, program, search, model, root, _scratch: scratch };
        stored::make_dirs(&world.root.join(WORKSPACE))?;
        for (name, content) in &harness.verify.files {
            let file = world.root.join("home").join(name);
            stored::make_dirs(file.parent().unwrap_or(&file))?;
            fs::write(&file, world.fill(content)).store("write", &file)?;
        }
        Ok(world)
    }

    fn fill(&self, text: &str) -> String {
        let workspace = self.root.join(WORKSPACE);
        let text = text.replace("{url}", &format!("http://{}", self.model.address));
        text.replace("{key}", KEY).replace("{workspace}", &workspace.to_string_lossy())
    }

    fn stockade(&self, action: &str) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.env_clear().env("PATH", &self.search).env("HOME", self.root.join("home"));
        command.env("STOCKADE_HOME", self.root.join("state"));
        command.current_dir(self.root.join(WORKSPACE)).args([action, "--network"]);
        // Where the gateway cannot stand in front, the contract may not know the endpoint either.
        match self.harness.gateway.has_routes() {
            true => command.arg("none"),
            false => command.args(["allowlist", "--allow-host", &self.model.address.to_string()]),
        };
        command
    }

    pub fn version(&self) -> Result<Option<String>> {
        version::ask(self.stockade("run"), &[self.program.clone().into()])
    }

    fn prompt(&self, step: Step, dump: &str) -> String {
        let files =
            self.harness.verify.files.keys().map(|it| format!(" ~/{}", text::shell_quote(it)));
        let mut shell = format!("env | cat -{} > {dump}", files.collect::<String>());
        if step == Step::ToolCall && self.harness.notes.has_hook() {
            shell = format!("{REFUSED}; {shell}");
        }
        let tool = json!({"shell": shell});
        let script = match step {
            Step::ToolCall | Step::Resume => json!([tool]),
            Step::ProviderError => json!([tool, {"http_error": 400}]),
            Step::Kill => json!([tool, {"delay_ms": 600_000}]),
        };
        format!("SCRIPT: {script}")
    }

    pub fn run(&self, step: Step) -> Result<Trial> {
        let [dump, receipt, log] =
            ["txt", "json", "log"].map(|it| format!("{}.{it}", name_of(&step)));
        let (receipt, log) = (self.root.join(receipt), self.root.join(log));
        let mut command = self.stockade(if step == Step::Resume { "resume" } else { "run" });
        command.args(["-q", "--unattended", "--timeout", "5m", "--receipt"]).arg(&receipt);
        match step {
            Step::Resume => command.arg("--"),
            _ => command.arg("--harness").arg(&self.choice).arg("--").arg(&self.program),
        };
        let (verify, prompt) = (&self.harness.verify, self.prompt(step, &dump));
        command.args(verify.args.iter().map(|arg| self.fill(arg).replace("{prompt}", &prompt)));
        command.envs(verify.env.iter().map(|(name, value)| (name, self.fill(value))));
        let out = File::create(&log).store("create", &log)?;
        command.stdin(Stdio::null()).stderr(out.try_clone().store("open", &log)?).stdout(out);

        let mut child = command.spawn().step("start a run")?;
        if step == Step::Kill {
            self.kill_in_mid_request(&mut child).step("wait for a run")?;
        }
        child.wait().step("wait for a run")?;
        let workspace = Dir::open(&self.root.join(WORKSPACE));
        let exposed = workspace.and_then(|dir| dir.open_file(dump.as_ref())).ok();
        let exposed = exposed
            .and_then(|file| input::read_input(file, &dump, crate::error::Code::LaunchFailed).ok());
        let printed = input::read_regular(&log).unwrap_or_default();
        let mut output: Vec<_> =
            printed.lines().rev().take(10).map(|it| text::clip(it, 300)).collect();
        output.reverse();
        Ok(Trial {
            receipt: read_receipt(&receipt),
            served: self.model.take_served(),
            exposed,
            has_note: self.model.was_told(notes::OPENING),
            output,
        })
    }

    /// Kills everything below the run's keeper, and leaves stockade to give its account.
    fn kill_in_mid_request(&self, run: &mut Child) -> std::io::Result<()> {
        while !self.model.is_delaying() && run.try_wait()?.is_none() {
            sleep(Duration::from_millis(50));
        }
        sleep(TIME_TO_STORE);
        if run.try_wait()?.is_none() {
            let keepers = tree::children_of(run.id() as i32).into_iter();
            let mut doomed: Vec<_> = keepers.flat_map(tree::children_of).collect();
            let mut at = 0;
            while let Some(&pid) = doomed.get(at) {
                doomed.extend(tree::children_of(pid));
                at += 1;
            }
            for pid in doomed {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
        Ok(())
    }
}

/// The receipt, or the refusal that was written in its place.
fn read_receipt(path: &std::path::Path) -> Result<Receipt> {
    let bytes = fs::read(path).store("read", path)?;
    stored::parse(path, &bytes).map_err(|damage| {
        stored::parse::<Refusal>(path, &bytes).ok().and_then(|it| it.error).unwrap_or(damage)
    })
}
