//! What a refusal means: why it happened, what the model can do in its place, and the rule that
//! would allow it. The notes, the summary and `allow` all say the same, since they ask here.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::record::RunRecord;
use crate::changes::journal;
use crate::checked;
use crate::contract::Access;
use crate::contract::path::covers;
use crate::error::{Context, Result};
use crate::gateway::credentials::uses;
use crate::input::read_regular;
use crate::plan::allowance::{self, Allowance};
use crate::plan::host::Host;
use crate::plan::hosts::Rule;
use crate::plan::local::{self, Service};
use crate::plan::policy::Network;
use crate::plan::read_grants::ReadGrants;
use crate::plan::trust::{SHARED_IN_HOME, holds_credentials};
use crate::plan::{git, tools};
use crate::receipt::{Denial, Effects, Operation};
use crate::session::RunDir;
use crate::session::id::SessionId;

/// How many rules one printed command holds.
const MAX_OPTIONS: usize = 3;
const MAX_OPTION_LENGTH: usize = 200;
const KERNEL_DIRS: [&str; 3] = ["/dev", "/proc", "/sys"];

const HAND_OVER: &str = "Describe the change to the user instead.";
const GO_ON: &str = "Go on without it if you can.";

pub struct Advice {
    pub denial: Denial,
    pub why: String,
    /// The reason on record, if it says more. It can quote the agent.
    pub detail: Option<String>,
    pub instead: &'static str,
    /// Empty if nothing would allow it, or if it is not for stockade to propose.
    pub rules: Vec<Allowance>,
}

pub struct Adviser<'a> {
    pub record: &'a RunRecord,
    pub host: &'a Host,
}

/// A run's refusals up to now, with the reasons that are on record.
pub fn refusals_so_far(run: &RunDir, record: &RunRecord) -> Result<Vec<Denial>> {
    let mut denials = Vec::new();
    for file in [run.journal(), run.egress()] {
        denials.extend(journal::denials_so_far(&file).store("read", &file)?);
    }
    denials.sort_by(|a, b| a.first_at.cmp(&b.first_at));
    Ok(with_reasons(denials, run, record))
}

pub fn with_reasons(denials: Vec<Denial>, run: &RunDir, record: &RunRecord) -> Vec<Denial> {
    let mut effects = Effects { denials: Some(denials), ..Effects::default() };
    // A refusal is worth telling even without its reason.
    let _ = checked::log::add_to(&mut effects, &run.checked(), &record.workspace, &mut Vec::new());
    uses::read(&run.credentials(), &mut effects, &mut Vec::new());
    effects.denials.unwrap_or_default()
}

/// What `--allow-local` would have to name to lift this refusal, if that is the flag for it.
pub fn local_service(denial: &Denial, network: Network) -> Option<Service> {
    let to: SocketAddr = denial.target.to_str()?.parse().ok()?;
    let is_local = network == Network::External || to.ip().is_loopback();
    if denial.operation == Operation::Network && is_local { Some(Service::at(to)) } else { None }
}

/// The command that allows these rules. If they are too many, or could not be shown as they are
/// typed, it is the one that asks about each.
pub fn command(session: &SessionId, rules: &[Allowance], workspace: &Path) -> String {
    let mut options: Vec<_> = rules.iter().map(|rule| rule.option(workspace)).collect();
    options.sort();
    options.dedup();
    if options.len() > MAX_OPTIONS
        && let Some(dir) = common_directory(rules).filter(|dir| covers(workspace, dir))
    {
        options = vec![Allowance::Write(dir).option(workspace)];
    }
    let is_plain = |option: &String| {
        let is_odd = |c: char| !c.is_ascii_graphic() && !c.is_alphanumeric() || "<>`\\".contains(c);
        option.len() <= MAX_OPTION_LENGTH && !option.contains(|c| c != ' ' && is_odd(c))
    };
    if options.len() > MAX_OPTIONS || !options.iter().all(is_plain) {
        options.clear();
    }
    [format!("stockade allow {}", session.short())]
        .into_iter()
        .chain(options)
        .collect::<Vec<_>>()
        .join(" ")
}

/// Tools save through a temporary file whose name is new each time, so a rule for it would not help.
/// Claude Code's is `NAME.tmp.PID.RANDOM`. Those of `sed -i` and `mkstemp` tell only the directory.
fn meant_by(path: PathBuf) -> PathBuf {
    let Some((dir, name)) = path.parent().zip(path.file_name().and_then(|it| it.to_str())) else {
        return path;
    };
    let is_random = |rest: &str| {
        (6..=8).contains(&rest.len())
            && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    if path.symlink_metadata().is_ok() {
        path
    } else if let Some((saved, rest)) = name.rsplit_once(".tmp.")
        && !saved.is_empty()
        && rest.contains('.')
        && rest.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'.')
    {
        dir.join(saved)
    } else if ["sed", "tmp", ".tmp"].iter().filter_map(|it| name.strip_prefix(it)).any(is_random) {
        dir.to_owned()
    } else {
        path
    }
}

fn common_directory(rules: &[Allowance]) -> Option<PathBuf> {
    let mut common: Option<&Path> = None;
    for rule in rules {
        let Allowance::Write(path) = rule else { return None };
        common = common.unwrap_or(path).ancestors().find(|dir| covers(dir, path));
    }
    common.map(Into::into)
}

impl Adviser<'_> {
    /// It leaves out the writes that changed no result, such as Python's bytecode, and the CLI's
    /// own attempt to save the user's answers.
    pub fn advise(&self, denials: Vec<Denial>) -> Vec<Advice> {
        if denials.is_empty() {
            return Vec::new();
        }
        let tools = tools::catalog::built_in();
        let matters = |it: &Denial| {
            !tools::is_harmless_write(tools, &it.target)
                && it.reason.as_deref() != Some(checked::DRAFTED)
        };
        denials.into_iter().filter(matters).filter_map(|denial| self.on(denial)).collect()
    }

    fn on(&self, mut denial: Denial) -> Option<Advice> {
        if denial.operation == Operation::Write {
            denial.target = meant_by(denial.target);
        }
        let (why, instead, rules) = match denial.operation {
            Operation::Read => return self.on_read(denial),
            Operation::Write | Operation::Delete | Operation::Rename | Operation::Metadata => {
                self.on_write(&denial)
            }
            Operation::Network => self.on_network(&denial),
            Operation::Credential => self.on_credential(&denial),
            Operation::Connect => (
                "it is a socket of a program outside the sandbox".into(),
                "The user can resume with --allow-socket.",
                Vec::new(),
            ),
            Operation::Process | Operation::Ipc => {
                ("it belongs to a program outside the sandbox".into(), GO_ON, Vec::new())
            }
            Operation::Unknown => {
                ("the program hides its calls from the sandbox".into(), GO_ON, Vec::new())
            }
        };
        let is_push = matches!(rules[..], [Allowance::Push(_)]);
        let detail = if is_push { None } else { denial.reason.clone() };
        Some(Advice { denial, why, detail, instead, rules })
    }

    /// `None` if the run may read the path.
    pub fn on_read(&self, denial: Denial) -> Option<Advice> {
        let (why, mut rules) =
            match allowance::for_reading(&self.record.terms(), &denial.target, self.host) {
                Ok(rules) if rules.is_empty() => return None,
                Ok(rules) => ("it is outside what this run may read", rules),
                Err(why) => (why, Vec::new()),
            };
        // As in `suggest`, no rule is offered for what may hold a secret.
        let RunRecord { contract, harness, workspace, .. } = self.record;
        let grants = ReadGrants::new(contract, harness.as_ref(), workspace, self.host);
        rules.retain(|_| grants.may_propose(&denial.target));
        Some(Advice { denial, why: why.into(), detail: None, instead: GO_ON, rules })
    }

    fn on_write(&self, denial: &Denial) -> (String, &'static str, Vec<Allowance>) {
        let (RunRecord { contract, workspace, .. }, path) = (self.record, &denial.target);
        let mut rules = match allowance::for_writing(&self.record.terms(), path, self.host) {
            Ok(rules) => rules,
            Err(why) => return (why, HAND_OVER, Vec::new()),
        };
        let access = contract.grant_for(path).map(|grant| grant.access);
        let (why, instead) = match rules.last() {
            None => ("the sandbox cannot make that change safely", GO_ON),
            Some(Allowance::Unprotect(_)) => {
                ("it is protected, since programs outside the sandbox would obey it", HAND_OVER)
            }
            _ if access == Some(Access::Markdown) => {
                ("this run may write only Markdown files there", HAND_OVER)
            }
            _ if covers(workspace, path) => {
                ("this run may not write that part of the workspace", HAND_OVER)
            }
            _ => {
                ("it is outside the workspace", "Use $TMPDIR, or a writable part of the workspace.")
            }
        };
        rules.retain(|_| self.may_propose(path));
        (why.into(), instead, rules)
    }

    /// The agent chooses what it is refused, so no command for these is put in the user's way.
    fn may_propose(&self, path: &Path) -> bool {
        let home = &self.host.home;
        let is_shared = SHARED_IN_HOME.iter().any(|dir| covers(path, &home.join(dir)));
        covers(&self.record.workspace, path)
            || path.is_absolute()
                && !is_shared
                && !holds_credentials(path, home)
                && !KERNEL_DIRS.iter().any(|dir| path.starts_with(dir))
    }

    fn on_network(&self, denial: &Denial) -> (String, &'static str, Vec<Allowance>) {
        let target = denial.target.to_string_lossy();
        let address = target.parse::<SocketAddr>().ok();
        if address.is_some_and(|to| local::metadata().iter().any(|range| range.contains(to))) {
            return ("it is the cloud's instance metadata".into(), GO_ON, Vec::new());
        }
        if let Some(service) = local_service(denial, self.record.network.mode) {
            let why =
                "it is no server of this run's, and this host's other services must be asked for";
            let instead = "Servers that you start yourself can be reached.";
            return (why.into(), instead, vec![Allowance::Local(service)]);
        }
        let rule = target.parse::<Rule>().ok().filter(Rule::is_one_host);
        let instead = match address {
            Some(_) => "Allowed hosts are reached only through the proxy in $HTTPS_PROXY.",
            None => GO_ON,
        };
        let rules = rule.map(Allowance::Host).into_iter().collect();
        ("it is not one of this run's allowed hosts".into(), instead, rules)
    }

    fn on_credential(&self, denial: &Denial) -> (String, &'static str, Vec<Allowance>) {
        if !denial.reason.as_ref().is_some_and(|reason| reason.contains("--allow-push")) {
            return ("the user's credential is not used for that".into(), GO_ON, Vec::new());
        }
        // With no branch allowed, a push is refused before git has said which it wants.
        let target = denial.target.to_string_lossy();
        let named = target.strip_prefix("push of refs/heads/").and_then(|it| it.split(' ').next());
        let branch = named.map(Into::into).or_else(|| self.current_branch());
        let rules = branch.filter(|it: &String| !it.contains('*')).map(Allowance::Push);
        let why = "this run may not push that branch".into();
        (why, "Your commits stay in the local repository.", rules.into_iter().collect())
    }

    fn current_branch(&self) -> Option<String> {
        let git_dir = self.record.workspace.ancestors().find_map(git::git_dir_of)?;
        let head = read_regular(&git_dir.join("HEAD"))?;
        Some(head.trim_end().strip_prefix("ref: refs/heads/")?.into())
    }
}
