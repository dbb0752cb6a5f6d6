//! `doctor`: one line per guarantee on this host, each found by trying it.

use serde::Serialize;

use super::output;
use crate::error::{Context, Result};
use crate::plan::enforcement::{self, Enforcement, Gap, Kernel, Mode};
use crate::plan::host::Host;
use crate::plan::toolchains;
use crate::sandbox::seccomp;
use crate::session::stored;
use crate::sys::security;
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

const LANDLOCK: &str = "Use Linux 5.13 or later, with Landlock enabled.";
const SCOPES: &str = "Use Linux 6.12 or later.";
const BROKER: &str = "This version cannot enforce it.";

const GUARANTEES: [(Gap, &str, &str); 10] = [
    (Gap::FileWrites, "writes stay inside the grants", LANDLOCK),
    (Gap::FileReads, "reads stay inside the grants", LANDLOCK),
    (Gap::Truncation, "files outside the grants cannot be truncated", "Use Linux 6.2 or later."),
    (Gap::DeviceIoctls, "readable devices take no ioctl", "Use Linux 6.10 or later."),
    (Gap::Signals, "processes outside the run cannot be signalled", SCOPES),
    (Gap::AbstractUnixSockets, "the host's abstract sockets are out of reach", SCOPES),
    (Gap::HostUnixSockets, "the host's named sockets are out of reach", "Use Linux 7.1 or later."),
    (Gap::ProtectedPaths, "protected paths stay unwritable", BROKER),
    (Gap::FileMetadata, "modes and times outside the grants stay as they are", BROKER),
    (Gap::OtherTerminals, "your other terminals are out of reach", BROKER),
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
        let mode = enforcement::choose(None, kernel);
        let abi = kernel.landlock.unwrap_or(0);
        let required = [
            (
                "enforcement",
                mode.clone()
                    .map(|mode| format!("{} by default, on Landlock ABI {abi}", name_of(&mode))),
            ),
            ("system_calls", try_seccomp().map(|()| "the seccomp filter installs".into())),
            (
                "state_directory",
                try_state(host).map(|()| format!("{} is writable", host.state_dir.display())),
            ),
        ];
        let mut checks: Vec<_> =
            required.iter().map(|(name, result)| Check::of(name, result)).collect();
        let offered = Enforcement::of(mode.unwrap_or(Mode::Landlock), kernel);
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
        for name in host.catalog().names() {
            let found = toolchains::find_program(
                name.as_ref(),
                host.var("PATH").unwrap_or_default(),
                &host.cwd,
            );
            checks
                .push(Check::of(&name, &found.map(|path| format!("found at {}", path.display()))));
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

/// The filter binds only the thread that installs it.
fn try_seccomp() -> Result<()> {
    let install = || {
        nix::sys::prctl::set_no_new_privs()?;
        Ok(security::install_filter(&seccomp::program()?)?)
    };
    let tried: std::io::Result<()> =
        std::thread::spawn(install).join().unwrap_or(Err(std::io::ErrorKind::Other.into()));
    tried.map_err(|error| {
        enforcement::unavailable(
            format!("the seccomp filter does not install: {error}"),
            "Use a kernel and a container profile that allow seccomp filters.",
        )
    })
}

fn try_state(host: &Host) -> Result<()> {
    stored::make_dirs(&host.state_dir)?;
    let file = tempfile::tempfile_in(&host.state_dir);
    file.and_then(|mut file| std::io::Write::write_all(&mut file, b"\n"))
        .store("write in", &host.state_dir)
}
