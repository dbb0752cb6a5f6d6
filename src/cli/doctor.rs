//! `doctor`: one line per guarantee on this host, each found by trying it, and one for each part
//! of the user's set-up that a run would lack.

use std::collections::BTreeSet;
use std::process::Command;

use serde::Serialize;

use super::output;
use crate::error::{Context, Result};
use crate::plan::enforcement::{Enforcement, Gap, Kernel, Mode};
use crate::plan::host::Host;
use crate::plan::options::{Options, Request};
use crate::plan::toolchains;
use crate::run::{Job, SessionChoice};
use crate::service::output_file::Refusal;
use crate::session::stored;
use crate::text::name_of;

#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
    remedy: Option<String>,
}

/// Any other CLI is listed only if it is installed.
const ALWAYS_LISTED: [&str; 2] = ["claude", "codex"];
const SETUP: &str = "setup";
const LANDLOCK: &str = "Use Linux 5.13 or later, with Landlock enabled.";
const BROKER: &str = "It needs `full` enforcement.";

const GUARANTEES: [(Gap, &str, &str); 14] = [
    (Gap::SystemCalls, "mounts, namespaces and io_uring are refused", "Allow seccomp filters."),
    (Gap::FileWrites, "writes stay inside the grants", LANDLOCK),
    (Gap::FileReads, "reads stay inside the grants", LANDLOCK),
    (Gap::Truncation, "files outside the grants cannot be truncated", BROKER),
    (Gap::DeviceIoctls, "readable devices take no ioctl", "Use Linux 6.10 or later."),
    (Gap::Signals, "processes outside the run cannot be signalled", BROKER),
    (Gap::AbstractUnixSockets, "the host's abstract sockets are out of reach", BROKER),
    (Gap::HostUnixSockets, "the host's named sockets are out of reach", BROKER),
    (Gap::LocalServices, "the host's TCP services and instance metadata are out of reach", BROKER),
    (Gap::ProtectedPaths, "protected paths stay unwritable", BROKER),
    (Gap::FileMetadata, "modes and times outside the grants stay as they are", BROKER),
    (Gap::OtherTerminals, "your other terminals are out of reach", BROKER),
    (Gap::HardLinks, "a hard link carries no change outside the grants", BROKER),
    (
        Gap::OtherProcesses,
        "other processes' priorities and System V objects are out of reach",
        BROKER,
    ),
];

impl Check {
    fn new(name: &str, detail: impl ToString, remedy: Option<&str>) -> Self {
        Self {
            name: name.into(),
            ok: remedy.is_none(),
            detail: detail.to_string(),
            remedy: remedy.map(Into::into),
        }
    }

    fn of(name: &str, result: &Result<String>) -> Self {
        match result {
            Ok(detail) => Self::new(name, detail, None),
            Err(error) => Self::new(name, &error.message, Some(&error.remedy)),
        }
    }
}

impl Doctor {
    pub fn execute(self, host: &Host) -> Result<()> {
        let kernel = Kernel::probe();
        let mode = try_run(Mode::Full);
        let abi = kernel.landlock.unwrap_or(0);
        let required = [
            (
                "enforcement",
                mode.clone()
                    .map(|mode| format!("{} by default, on Landlock ABI {abi}", name_of(&mode))),
            ),
            (
                "state_directory",
                try_state(host).map(|()| format!("{} is writable", host.state_dir.display())),
            ),
        ];
        let mut checks: Vec<_> =
            required.iter().map(|(name, result)| Check::of(name, result)).collect();
        let best = mode.or_else(|_| try_run(Mode::Landlock)).unwrap_or(Mode::None);
        let offered = Enforcement::of(best, kernel);
        for (gap, detail, remedy) in GUARANTEES {
            checks.push(Check::new(
                &name_of(&gap),
                detail,
                (!offered.enforces(gap)).then_some(remedy),
            ));
        }
        let inotify =
            <notify::INotifyWatcher as notify::Watcher>::new(|_| (), notify::Config::default());
        let remedy = "Raise fs.inotify.max_user_instances; until then capture polls.";
        checks.push(Check::new(
            "live_capture",
            "inotify is available",
            inotify.is_err().then_some(remedy),
        ));
        let mut commands = vec!["/bin/sh".to_owned()];
        for name in host.catalog().names() {
            let found = toolchains::find_program(
                name.as_ref(),
                host.var("PATH").unwrap_or_default(),
                &host.cwd,
            );
            if found.is_ok() {
                commands.push(name.to_string());
            }
            if found.is_ok() || ALWAYS_LISTED.contains(&&*name) {
                let found = found.map(|path| format!("found at {}", path.display()));
                checks.push(Check::of(&name, &found));
            }
        }
        if best != Mode::None {
            checks.extend(check_setup(&commands, best, host)?);
        }
        if self.json {
            output::json(&checks)?;
        } else {
            let row = |check: Check| {
                let detail = check
                    .remedy
                    .map_or(check.detail.clone(), |remedy| format!("{}. {remedy}", check.detail));
                vec![if check.ok { "ok" } else { "no" }.to_owned(), check.name, detail]
            };
            output::table(&checks.into_iter().map(row).collect::<Vec<_>>())?;
        }
        required.into_iter().try_for_each(|(_, result)| result.map(drop))
    }
}

/// Plans a run of each command in the current directory, and reports what the plans leave out.
fn check_setup(commands: &[String], mode: Mode, host: &Host) -> Result<Vec<Check>> {
    let scratch = tempfile::tempdir().step("create a temporary directory")?;
    // No run starts in a directory that holds one of these.
    let here = host.workspace(None)?;
    let is_project = !host.home.starts_with(&here) && !host.state_dir.starts_with(&here);
    let workspace = if is_project { here } else { scratch.path().to_owned() };
    let (mut faults, mut variables) = (Vec::new(), BTreeSet::new());
    for command in commands {
        let mut options = Options::new(vec![command.into()], host);
        let workspace = Some(workspace.clone());
        let request = Request { workspace, enforcement: Some(mode), ..Request::default() };
        let applied = options.apply(request, host);
        let plan = match applied.and_then(|_| Job::plan(options, SessionChoice::New, host)) {
            Ok(job) => job.plan,
            Err(error) => {
                faults
                    .push((format!("{command} would not start: {}", error.message), error.remedy));
                continue;
            }
        };
        let (lacking, others): (Vec<_>, Vec<_>) =
            plan.not_carried.iter().partition(|it| it.is_unremarkable_variable());
        // A variable that some run gets is not lost.
        let lacking: BTreeSet<_> = lacking.into_iter().map(|it| it.what.clone()).collect();
        variables = if *command == commands[0] { lacking } else { &variables & &lacking };
        faults.extend(
            others.iter().map(|it| (format!("{}: {}", it.what, it.why), it.remedy.clone())),
        );
        let is_listed =
            |warning: &&String| plan.not_carried.iter().any(|it| it.warning() == **warning);
        let warnings = plan.warnings.iter().filter(|warning| !is_listed(warning));
        faults
            .extend(warnings.map(|warning| (warning.clone(), "Each launch warns of this.".into())));
    }
    let mut checks: Vec<Check> = Vec::new();
    for (detail, remedy) in faults {
        if !checks.iter().any(|check| check.detail == detail) {
            checks.push(Check::new(SETUP, detail, Some(&remedy)));
        }
    }
    if checks.is_empty() {
        checks.push(Check::new(SETUP, "your settings work in a run", None));
    }
    if !variables.is_empty() {
        let names = Vec::from_iter(variables).join(", ");
        let detail = format!("these stay outside unless `--env` names them: {names}");
        checks.push(Check::new("variables", detail, None));
    }
    Ok(checks)
}

/// Runs a command that does nothing, in a state directory of its own, as the surest test.
fn try_run(mode: Mode) -> Result<Mode> {
    let scratch = tempfile::tempdir().step("create a temporary directory")?;
    let (workspace, receipt) = (scratch.path().join("workspace"), scratch.path().join("receipt"));
    stored::make_dirs(&workspace)?;
    let mut run = Command::new("/proc/self/exe");
    run.args(["run", "--enforcement", &name_of(&mode), "--receipt"])
        .arg(&receipt)
        .args(["/bin/sh", "-c", ":"]);
    run.env_clear().env("HOME", "/nonexistent").env("STOCKADE_HOME", scratch.path().join("state"));
    let output = run.current_dir(workspace).output().step("start a trial run")?;
    match stored::read::<Refusal>(&receipt)?.and_then(|receipt| receipt.error) {
        Some(error) => Err(error),
        None if output.status.success() => Ok(mode),
        None => Err(std::io::Error::other(output.status.to_string())).step("finish a trial run"),
    }
}

fn try_state(host: &Host) -> Result<()> {
    stored::make_dirs(&host.state_dir)?;
    let file = tempfile::tempfile_in(&host.state_dir);
    file.and_then(|mut file| std::io::Write::write_all(&mut file, b"\n"))
        .store("write in", &host.state_dir)
}
