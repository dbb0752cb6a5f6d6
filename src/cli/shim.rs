//! `shim`: writes one executable that stands in for a CLI, for the programs that take only a path.

use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::builder::Resettable;
use clap::parser::ValueSource;
use serde::Serialize;

use super::output;
use super::run::Launch;
use crate::error::{Code, Context, Error, Result};
use crate::harness::Harness;
use crate::input::read_regular;
use crate::plan::environment::{self, holds_secret};
use crate::plan::guarded::Guarded;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::{policy, toolchains};
use crate::service::output_file::OutputFile;
use crate::service::receipt_dir;
use crate::session::guarded;
use crate::text::shell_quote;

/// The second line of every shim.
const MARK: &str = "# Written by `stockade shim`. Each call is one confined run.";

/// The options of `run` that make no sense for many calls, each with what to do instead.
const REFUSED: [(&str, &str); 5] = [
    ("dry_run", "Try the options with `stockade run --dry-run`."),
    ("events", "`stockade logs` shows a run's events."),
    ("harness", "Give the harness as the first argument."),
    ("receipt", "Use --receipt-dir, which gives each call a file of its own."),
    ("shim", "Leave it out."),
];

/// The options whose path starts at the current directory, which a call will not share.
const PATHS: [&str; 5] = ["contract", "prices", "receipt_dir", "sign_key", "workspace"];

#[derive(clap::Args)]
#[command(
    override_usage = "stockade shim HARNESS -o FILE [OPTIONS] [-- COMMAND...]",
    mut_arg("json", |json| json.requires(Resettable::Reset).help("Print what was written, as JSON")),
    mut_args(|arg| {
        let is_refused = REFUSED.iter().any(|(id, _)| arg.get_id() == id);
        if is_refused { arg.hide(true) } else { arg }
    })
)]
pub struct Shim {
    /// The CLI's harness, by name or as a file
    #[arg(value_name = "HARNESS")]
    cli: OsString,
    /// The executable to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    launch: Launch,
    /// What starts the CLI [default: its command, on PATH or in node_modules/.bin]
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Written {
    shim: String,
    harness: String,
    command: Vec<String>,
    options: Vec<String>,
}

fn invalid(what: impl std::fmt::Display, remedy: &str) -> Error {
    Code::InvalidArguments.error(what, remedy)
}

fn text_of(word: impl AsRef<OsStr>) -> Result<String> {
    let word = word.as_ref();
    let not_text = || invalid(format!("`{}` is not UTF-8", word.display()), "Use another name.");
    word.to_str().map(Into::into).ok_or_else(not_text)
}

fn is_shim(file: &Path) -> bool {
    read_regular(file).is_some_and(|text| text.lines().nth(1) == Some(MARK))
}

impl Shim {
    /// `args` are those after `shim`, from which the options are copied.
    pub fn execute(self, args: &[OsString], host: &Host) -> Result<()> {
        let (matches, options) = given_options(args, host)?;
        let harness = host.catalog().load(&self.cli)?;
        let choice = match host.catalog().file_of(&self.cli) {
            Some(file) => host.cwd.join(file).into_os_string(),
            None => self.cli.clone(),
        };
        let path = std::path::absolute(&self.output).step("find the current directory")?;
        check_place(&path, &harness, host)?;
        let command = self.command(&harness, host)?;

        // A mistake in the options shows now, and not in a call whose errors an SDK may swallow.
        let mut resolved = Options::new(command.iter().map(Into::into).collect(), host);
        let mut request = self.launch.request(host);
        request.harness = Some(choice.clone());
        if let Some(prices) = &mut request.rules.prices {
            *prices = host.base(&host.cwd).absolute(prices);
        }
        resolved.apply(request, host)?.iter().for_each(|warning| output::warning(warning));

        let written =
            Written { shim: text_of(&path)?, harness: text_of(choice)?, command, options };
        if let Some(dir) = &resolved.flag_rules.receipt_dir {
            receipt_dir::reserve(dir, &host.cwd, host)?;
        }
        let file = OutputFile::claim("--output", &path, &host.cwd, host)?;
        let file = file.write(&written.script(host)?)?;
        file.set_permissions(Permissions::from_mode(0o755)).store("make executable", &path)?;
        guarded::note(Guarded::shim(&path, &resolved, host), host)?;
        output::either(matches.get_flag("json"), &written, std::slice::from_ref(&written.shim))
    }

    /// With the program's absolute path, since an SDK may call the shim with no PATH.
    fn command(&self, harness: &Harness, host: &Host) -> Result<Vec<String>> {
        let on_path = std::env::split_paths(host.var("PATH").unwrap_or_default());
        let installed = host.cwd.ancestors().map(|dir| dir.join("node_modules/.bin"));
        let search = std::env::join_paths(on_path.chain(installed)).unwrap_or_default();
        let find = |name: &OsStr| toolchains::find_program(name, &search, &host.cwd);
        let program = match self.command.first() {
            Some(name) => find(name)?,
            None => harness.commands.iter().find_map(|name| find(name.as_ref()).ok()).ok_or_else(
                || {
                    let what = format!("`{}` was not found", harness.name);
                    Code::CommandNotFound.error(what, "Install it, or give its path after `--`.")
                },
            )?,
        };
        if is_shim(&program) {
            let what = format!("{} is a shim itself", program.display());
            return Err(invalid(what, "Give the CLI's own path after `--`."));
        }
        let rest = self.command.iter().skip(1).map(text_of);
        [text_of(program)].into_iter().chain(rest).collect()
    }
}

fn check_place(path: &Path, harness: &Harness, host: &Host) -> Result<()> {
    let is_empty = path.metadata().is_ok_and(|found| found.is_file() && found.len() == 0);
    if path.symlink_metadata().is_ok() && !is_empty && !is_shim(path) {
        let what = format!("{} exists, and is not a shim", path.display());
        return Err(invalid(what, "Name another file, or remove it first."));
    }
    let has_clis_name = harness.commands.iter().any(|name| path.ends_with(name));
    let dir = path.parent().and_then(|dir| dir.canonicalize().ok());
    let mut search = std::env::split_paths(host.var("PATH").unwrap_or_default());
    if has_clis_name && dir.is_some() && search.any(|entry| entry.canonicalize().ok() == dir) {
        return Err(invalid(
            format!("{} would take the place of the CLI on your PATH", path.display()),
            "stockade needs the real one there, to refresh a login. Give the shim another name.",
        ));
    }
    Ok(())
}

/// The options of `run` that the command line has, each as one word.
fn given_options(args: &[OsString], host: &Host) -> Result<(clap::ArgMatches, Vec<String>)> {
    let own = <Shim as clap::Args>::augment_args(clap::Command::new("shim").no_binary_name(true));
    let matches = own.try_get_matches_from(args).map_err(|usage| super::usage_error(&usage))?;
    let mut words = Vec::new();
    for arg in <Launch as clap::Args>::augment_args(clap::Command::new("run")).get_arguments() {
        let id = arg.get_id().as_str();
        if matches.value_source(id) != Some(ValueSource::CommandLine)
            || ["json", "quiet"].contains(&id)
        {
            continue;
        }
        let short = || format!("-{}", arg.get_short().unwrap_or_default());
        let flag = arg.get_long().map_or_else(short, |long| format!("--{long}"));
        if let Some((_, remedy)) = REFUSED.iter().find(|(refused, _)| *refused == id) {
            return Err(invalid(format!("a shim cannot have `{flag}`"), remedy));
        } else if !arg.get_action().takes_values() {
            words.push(flag);
            continue;
        }
        for value in matches.get_raw(id).into_iter().flatten() {
            words.push(format!("{flag}={}", text_of(for_any_call(id, value, host)?)?));
        }
    }
    Ok((matches, words))
}

/// An option's value, in a form that means the same wherever the shim is called.
fn for_any_call(id: &str, value: &OsStr, host: &Host) -> Result<OsString> {
    Ok(match id {
        "contract" if value == "-" => {
            return Err(invalid(
                "a shim's standard input is the CLI's",
                "Put the contract in a file.",
            ));
        }
        "sign_key" if value == "none" => value.to_owned(),
        "policy" => policy::file_of(value, &host.cwd, host).map_or(value.to_owned(), Into::into),
        "env" => match environment::split(value) {
            Some((name, Some(secret))) if holds_secret(name, secret) => {
                let what = format!("the value of `{name}` would be written into the shim");
                return Err(invalid(
                    what,
                    &format!("Write `--env {name}`, and set it for the call."),
                ));
            }
            _ => value.to_owned(),
        },
        _ if PATHS.contains(&id) => host.base(&host.cwd).absolute(value.as_ref()).into(),
        _ => value.to_owned(),
    })
}

impl Written {
    fn script(&self, host: &Host) -> Result<String> {
        // Other shells drop a variable whose name is no identifier. With -p, bash reads no BASH_ENV.
        let shell = if Path::new("/bin/bash").exists() { "/bin/bash -p" } else { "/bin/sh" };
        let stockade = text_of(std::env::current_exe().step("find stockade's own path")?)?;
        let quoted = |words: &[String]| {
            words.iter().map(|word| format!("  {} \\\n", shell_quote(word))).collect::<String>()
        };
        Ok(format!(
            "#!{shell}\n{MARK}\n\
             [ -n \"${{STOCKADE_HOME-}}\" ] || export STOCKADE_HOME={state}\n\
             export STOCKADE_CONFIG_DIR={config}\n\
             exec {stockade} run --quiet --shim \"$0\" --harness {harness} \\\n{options}  -- \\\n{command}  \"$@\"\n",
            state = shell_quote(&text_of(&host.state_dir)?),
            // A script may give the call another HOME, which must not lose the user's own rules.
            config = shell_quote(&text_of(&host.config_dir)?),
            stockade = shell_quote(&stockade),
            harness = shell_quote(&self.harness),
            options = quoted(&self.options),
            command = quoted(&self.command),
        ))
    }
}
