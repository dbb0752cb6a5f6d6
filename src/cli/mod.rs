//! The command line: arguments in, text and an exit code out. Each command has its own file.

mod allow;
mod args;
mod batch;
mod closing;
mod completions;
mod context;
mod diff;
mod doctor;
mod dry_run;
mod explain;
mod export;
mod flags;
mod fork;
mod gc;
mod git_helper;
mod harness;
mod import;
mod list;
mod logs;
mod man;
mod mcp;
mod misplaced;
mod notes_hook;
mod output;
mod read;
mod rm;
mod run;
mod save;
mod schema;
mod serve;
mod shielded;
mod shim;
mod show;
mod steps;
mod stop;
mod suggest;
mod summary;
mod trust;
mod undo;
mod verify;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::signal::{SigSet, Signal};

use crate::error::{Code, Context, Error, Result};
use crate::plan::host::Host;
use crate::run::{dismiss_keeper, fork_keeper};
use crate::{diagnostics, scripted, service};
use stockade_keeper::sys::signals;

/// Runs agent CLIs under a write contract that the kernel enforces, and hands back a receipt.
#[derive(Parser)]
#[command(
    name = "stockade",
    version,
    after_help = "A harness's name runs it: `stockade claude -p \"...\"` is `stockade run -- claude -p \"...\"`.\n\
                  The options of `run` may come before the name."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command confined, in a new session
    Run(run::Run),
    /// Continue a session, with its HOME, options and native session
    Resume(run::Resume),
    /// Write an executable that stands in for a CLI, for SDKs and editors
    Shim(shim::Shim),
    /// List the sessions, latest first
    List(list::List),
    /// Show a session's latest receipt
    Show(show::Show),
    /// Show a run's events
    Logs(logs::Logs),
    /// List a run's steps: each round of tool calls, with what it changed
    Steps(steps::Steps),
    /// Show what a run changed in the workspace
    Diff(diff::Diff),
    /// Take a run's changes back
    Undo(undo::Undo),
    /// Take the latest undo back
    Redo(undo::Redo),
    /// Check that a session's or a bundle's evidence is intact
    Verify(verify::Verify),
    /// Write a run as a page, a summary, a trajectory, spans or a bundle
    Export(export::Export),
    /// Add the sessions in bundles to those here
    Import(import::Import),
    /// End a session's live run
    Stop(stop::Stop),
    /// Remove sessions, with their HOME and evidence
    Rm(rm::Rm),
    /// Copy a session, so that two branches go on independently
    Fork(fork::Fork),
    /// Remove old sessions, by age or to fit a size
    Gc(gc::Gc),
    /// Read and write a session's context, also from inside its run
    Context(context::Context),
    /// Run a file of jobs, some at a time
    Batch(batch::Batch),
    /// Serve JSON-RPC on a unix socket, or MCP over HTTP
    Serve(serve::Serve),
    /// Serve the agent's or the operator's MCP tools over standard input and output
    Mcp(mcp::Mcp),
    /// Supervise one run for the process that started this one
    #[command(hide = true, name = service::runner::COMMAND)]
    Job,
    /// Read the figures from a CLI's existing session stores, without running it
    Read(read::Read),
    /// Say whether a run could read and write each path, and what would allow it
    Explain(explain::Explain),
    /// Allow a live run, or the session's next, something that it was refused
    Allow(allow::Allow),
    /// Print a policy that would allow what a run was refused
    Suggest(suggest::Suggest),
    /// Show what waits for your word in this workspace, such as "don't ask again", and accept it
    Trust(trust::Trust),
    /// List, show, check and verify harness contracts
    #[command(subcommand)]
    Harness(harness::Harness),
    /// Say which guarantees hold on this host, and what of your set-up would not work in a run
    Doctor(doctor::Doctor),
    /// Print the JSON Schema of a receipt, an event, a policy, a tool's or a credential's file, or a write or harness contract
    Schema(schema::Schema),
    /// Print a shell's completions
    Completions(completions::Completions),
    /// Print the manual page
    Man(man::Man),
    /// Serve a scripted model on loopback, for the demo and the tests
    #[command(hide = true)]
    ScriptedModel(scripted::Options),
    #[command(external_subcommand)]
    Shorthand(Vec<OsString>),
}

pub fn main() -> ExitCode {
    let code = start().unwrap_or_else(|error| {
        output::error(&error);
        error.code.exit_code()
    });
    dismiss_keeper();
    ExitCode::from(code)
}

/// The keeper is forked before any secret is read, and so before it is known to be needed.
fn start() -> Result<u8> {
    if first_argument_is(crate::plan::shield::COMMAND) {
        match shielded::execute(&std::env::args_os().skip(2).collect::<Vec<_>>())? {}
    }
    if first_argument_is(notes_hook::COMMAND) {
        return Ok(notes_hook::execute());
    }
    if first_argument_is(crate::plan::credentials::HELPER_COMMAND) {
        return git_helper::execute(&std::env::args_os().skip(2).collect::<Vec<_>>());
    }
    // While it is ignored, the kernel discards the exit status of every child.
    signals::restore_default(Signal::SIGCHLD).step("restore SIGCHLD")?;
    if first_argument_is(service::runner::COMMAND) {
        service::job::leave_caller()?;
    }
    fork_keeper();
    dispatch(std::env::args_os().collect())
}

/// Leaves no copy of the arguments in memory, where the keeper would inherit it.
fn first_argument_is(word: &str) -> bool {
    let mut matches = false;
    for (index, argument) in std::env::args_os().enumerate() {
        matches |= index == 1 && argument == word;
        let mut bytes = argument.into_encoded_bytes();
        bytes.fill(0);
        std::hint::black_box(&bytes);
    }
    matches
}

fn dispatch(mut args: Vec<OsString>) -> Result<u8> {
    let general = ["-h", "--help", "-V", "--version"];
    let is_implied = args.get(1).is_some_and(|arg| {
        arg.as_bytes().starts_with(b"-") && !general.iter().any(|flag| arg == flag)
    });
    if is_implied {
        args.insert(1, "run".into());
    }
    let mut host = Host::current()?;
    let log_started = diagnostics::start(&mut host);
    let command = match Cli::try_parse_from(&args) {
        Ok(cli) => cli.command,
        Err(usage) if !usage.use_stderr() => return output::print(&usage.to_string()).map(|()| 0),
        Err(usage) => return Err(run::refuse_usage(usage_error(&usage), &args, &host)),
    };
    // A job reports its errors to the process that started it.
    if !matches!(command, Command::Job) {
        log_started.clone().map_err(|error| run::refuse_usage(error, &args, &host))?;
    }
    if !matches!(
        command,
        Command::Run(_) | Command::Resume(_) | Command::Shorthand(_) | Command::Job
    ) {
        dismiss_keeper();
    }
    match command {
        Command::Run(run) => {
            if is_implied {
                refuse_misplaced(&args, &run.command)?;
            }
            return run.execute(&host);
        }
        Command::Resume(resume) => return resume.execute(&host),
        Command::Shorthand(command) => return run::Run::shorthand(command, &host)?.execute(&host),
        Command::Batch(batch) => return batch.execute(&host),
        Command::Context(context) => return context.execute(&host),
        Command::Verify(verify) => return verify.execute(&host),
        Command::Shim(shim) => shim.execute(&args[2..], &host),
        Command::Diff(diff) => diff.execute(&host),
        Command::Undo(undo) => undo.execute(&host),
        Command::Redo(redo) => redo.execute(&host),
        Command::Steps(steps) => steps.execute(&host),
        Command::Export(export) => export.execute(&host),
        Command::Import(import) => import.execute(&host),
        Command::Job => service::job::main(&host, log_started),
        Command::Fork(fork) => fork.execute(&host),
        Command::Gc(gc) => gc.execute(&host),
        Command::Serve(serve) => serve.execute(&host),
        Command::Mcp(mcp) => mcp.execute(&host),
        Command::List(list) => list.execute(&host),
        Command::Show(show) => show.execute(&host),
        Command::Logs(logs) => logs.execute(&host),
        Command::Stop(stop) => stop.execute(&host),
        Command::Rm(rm) => rm.execute(&host),
        Command::Read(read) => read.execute(&host),
        Command::Explain(explain) => explain.execute(&host),
        Command::Allow(allow) => allow.execute(&host),
        Command::Suggest(suggest) => suggest.execute(&host),
        Command::Trust(trust) => trust.execute(&host),
        Command::Harness(harness) => harness.execute(&host),
        Command::Doctor(doctor) => doctor.execute(&host),
        Command::Schema(schema) => schema.execute(),
        Command::Completions(completions) => completions.execute(),
        Command::Man(man) => man.execute(),
        Command::ScriptedModel(options) => scripted::serve(options),
    }
    .map(|()| 0)
}

/// `stockade -C DIR rm` is not meant to run `/bin/rm`, unless a `--` says so.
fn refuse_misplaced(args: &[OsString], command: &[OsString]) -> Result<()> {
    if args.iter().rev().nth(command.len()).is_some_and(|before| before == "--") {
        return Ok(());
    }
    let cli = Cli::command();
    match command.first().and_then(|word| cli.find_subcommand(word)) {
        Some(own) => Err(Code::InvalidArguments.error(
            format!("`{own}` is a command of stockade's, and its options come after it"),
            format!("Put the options after `{own}`. To confine a program of that name, put `--` before it."),
        )),
        None => Ok(()),
    }
}

fn usage_error(usage: &clap::Error) -> Error {
    let text = usage.to_string();
    let (what, remedy) = match text.strip_prefix("error: ") {
        Some(rest) => rest.split_once("\n\n").unwrap_or((rest, "")),
        None => ("a command is needed", text.as_str()),
    };
    Code::InvalidArguments
        .error(what.split_whitespace().collect::<Vec<_>>().join(" "), remedy.trim_end())
}

/// Calls `act` on a thread when this process is told to end. No other thread may exist yet.
fn on_signal(act: impl FnOnce(Signal) + Send + 'static) -> Result<()> {
    let signals = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM].into_iter();
    let set: SigSet = signals.filter(|signal| !signals::is_ignored(*signal)).collect();
    set.thread_block().step("block signals")?;
    std::thread::Builder::new().spawn(move || set.wait().map(act)).step("start a thread").map(drop)
}
