//! `run`, `resume` and the harness shorthand.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::args::Target;
use super::flags::Flags;
use super::{closing, dry_run, misplaced, output};
use crate::error::{Code, Error, Result};
use crate::harness::argv;
use crate::plan::guarded::Guarded;
use crate::plan::host::Host;
use crate::plan::options::{Options, Request};
use crate::run::recover::Recovery;
use crate::run::{Finished, Job, SessionChoice};
use crate::service::output_file::{self, OutputFile, write_refusal};
use crate::service::receipt_dir::{self, ReceiptSlot};
use crate::service::rpc;
use crate::session::guarded;
use crate::{parallel, plan};

#[derive(clap::Args)]
#[command(override_usage = "stockade run [OPTIONS] -- COMMAND [ARGS]...")]
pub struct Run {
    #[command(flatten)]
    launch: Launch,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Resume {
    /// A session's id or a unique prefix of one [default: this workspace's latest]
    session: Option<String>,
    #[command(flatten)]
    launch: Launch,
    /// The CLI's other arguments, such as `-p "next"` or `exec "next"`
    #[arg(last = true)]
    args: Vec<OsString>,
}

#[derive(Default, clap::Args)]
pub struct Launch {
    #[command(flatten)]
    flags: Flags,
    /// Refuse a CLI version that no conformance receipt covers
    #[arg(long)]
    require_conformance: bool,
    /// Write the receipt to FILE as JSON
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    /// Write each run's receipt to a file of its own in DIR
    #[arg(long, value_name = "DIR")]
    receipt_dir: Option<PathBuf>,
    /// Copy the run's transcript to where the bare CLI keeps its own
    #[arg(long)]
    share_transcripts: bool,
    /// The shim that this call comes through
    #[arg(long, hide = true, value_name = "FILE")]
    shim: Option<PathBuf>,
    /// Sign the receipt with this SSH key, which the agent must not be able to read
    #[arg(long, value_name = "FILE|none")]
    sign_key: Option<PathBuf>,
    /// Write events to FILE as JSON Lines, as they happen
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Leave secrets in the files of --receipt and --events
    #[arg(long)]
    unredacted: bool,
    /// Print the plan and run nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the plan as JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
}

/// What a run starts from, before this command line's options are applied.
struct Start {
    options: Options,
    choice: SessionChoice,
}

impl Run {
    pub fn shorthand(command: Vec<OsString>, host: &Host) -> Result<Self> {
        let name = command.first().cloned().unwrap_or_default();
        if host.catalog().name_for(&name).is_none() {
            return Err(Code::InvalidArguments.error(
                format!("`{}` is neither a command nor a harness", name.display()),
                format!(
                    "See `stockade --help`. To confine any program: `stockade run -- {}`.",
                    name.display()
                ),
            ));
        }
        Ok(Self { launch: Launch::default(), command })
    }

    pub fn execute(self, host: &Host) -> Result<u8> {
        let start = Start { options: Options::new(self.command, host), choice: SessionChoice::New };
        self.launch.execute(Ok(start), host)
    }
}

impl Resume {
    pub fn execute(self, host: &Host) -> Result<u8> {
        let target =
            Target { session: self.session, workspace: self.launch.flags.workspace.clone() };
        let start = || {
            let (session, state) = target.find(host)?;
            let recovery = if self.launch.dry_run { Recovery::Skip } else { Recovery::Recover };
            let lock = recovery.lock(&session, &state)?;
            let mut options = session.record()?.options;
            if options.command.is_empty() {
                let what = format!("{} has had no run", session.id);
                return Err(
                    Code::SessionNotFound.error(what, "Start its first through the service.")
                );
            }
            let kept = match options.load_harness(host)? {
                Some(harness) => argv::program_len(&harness, &options.command),
                None if self.args.is_empty() => options.command.len(),
                None => 1,
            };
            options.command.truncate(kept);
            options.command.extend(self.args);
            Ok(Start { options, choice: SessionChoice::Resumed(session, lock) })
        };
        self.launch.execute(start(), host)
    }
}

impl Launch {
    fn execute(&self, start: Result<Start>, host: &Host) -> Result<u8> {
        let ((), job) = parallel::both(plan::parse_built_in_files, || self.plan(start?, host));
        if self.dry_run {
            return dry_run::print(&job?.plan, self.json).map(|()| 0);
        }
        let workspace = match &job {
            Ok(job) => job.plan.launch.workspace.clone(),
            Err(_) => host.workspace(self.flags.workspace.as_deref()).unwrap_or(host.cwd.clone()),
        };
        let claim = |flag, path: &Option<PathBuf>| {
            path.as_ref().map(|path| OutputFile::claim(flag, path, &workspace, host)).transpose()
        };
        let receipt_file = claim("--receipt", &self.receipt)?;
        let mut signature_file = None;
        let mut at_terminal = None;
        let mut slot = None;
        let receipt_dir = match &job {
            Ok(job) => job.plan.receipt_dir.clone(),
            Err(_) => self.request(host).rules.receipt_dir,
        };
        let finished = job.and_then(|job| {
            at_terminal = job.harness_at_terminal().cloned();
            if let Some(file) = &receipt_file
                && job.signs()
            {
                signature_file = file.claim_signature(&workspace, host)?;
            }
            let events = match claim("--events", &self.events)? {
                Some(file) => Some(file.write("")?),
                None => None,
            };
            slot = ReceiptSlot::claim(&job, host)?;
            for warning in &job.plan.warnings {
                output::warning(warning);
            }
            job.run(host, events, &output::warning, |started| rpc::serve_run(started, host))
        });
        let Finished { receipt, exit_code, sealed, waiting, output: _draining } = match finished {
            Ok(finished) => finished,
            Err(error) => {
                let error = receipt_dir::refuse(error, receipt_dir.as_deref(), &workspace, host);
                return Err(write_refusal(error, receipt_file));
            }
        };
        if !self.quiet {
            output::note(closing::lines(&receipt, at_terminal.as_ref(), waiting, host));
        }
        if let Some(error) = &receipt.error {
            output::error(error);
        }
        let in_dir = slot.map_or(Ok(()), |slot| slot.hand_over(&sealed));
        output_file::hand_over(sealed, receipt_file, signature_file).and(in_dir).map(|()| exit_code)
    }

    pub(super) fn request(&self, host: &Host) -> Request {
        let mut request =
            Request { sign_key: self.sign_key.clone(), ..self.flags.clone().request() };
        request.rules.receipt_dir =
            self.receipt_dir.as_ref().map(|dir| host.base(&host.cwd).absolute(dir));
        request.rules.share_transcripts = self.share_transcripts.then_some(true);
        request
    }

    fn plan(&self, Start { mut options, choice }: Start, host: &Host) -> Result<Job> {
        options.passes_descriptors = true;
        options.shim = self.shim.as_ref().map(|path| host.cwd.join(path));
        let mut warnings = options.apply(self.request(host), host)?;
        // It may have been copied or moved since it was written.
        if let Some(path) = &options.shim
            && !self.dry_run
        {
            guarded::note(Guarded::shim(path, &options, host), host)?;
        }
        let command = options.command.clone();
        let mut job = if self.dry_run {
            Job::plan(options, choice, host)?
        } else {
            Job::prepare(options, choice, host)?
        };
        // An SDK that asks for the CLI's version has made no call.
        if self.shim.is_some() && job.is_utility() {
            job.plan.receipt_dir = None;
        }
        if self.require_conformance {
            job.require_conformance(host)?;
        }
        if let Some(harness) = job.harness() {
            let own = || <Self as clap::Args>::augment_args(clap::Command::new("run"));
            warnings.extend(misplaced::hints(harness, &command, own));
        }
        job.unredacted = self.unredacted;
        job.plan.warnings.splice(0..0, warnings);
        Ok(job)
    }
}

/// Honours `--receipt` on a command line that did not parse.
pub fn refuse_usage(error: Error, args: &[OsString], host: &Host) -> Error {
    let launches = args.get(1).is_some_and(|command| command == "run" || command == "resume");
    let own: Vec<_> = args.iter().take_while(|arg| launches && *arg != "--").collect();
    let path = own.iter().enumerate().find_map(|(at, arg)| {
        match arg.as_bytes().strip_prefix(b"--receipt")? {
            [] => Some(Path::new(own.get(at + 1)?)),
            [b'=', path @ ..] => Some(Path::new(std::ffi::OsStr::from_bytes(path))),
            _ => None,
        }
    });
    write_refusal(
        error,
        path.and_then(|path| OutputFile::claim("--receipt", path, &host.cwd, host).ok()),
    )
}
