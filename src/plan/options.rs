//! Resolves what the user asked for into a session's options, which `resume` starts from.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::enforcement::Mode;
use super::environment;
use super::host::Host;
use super::keys::Keys;
use super::layers::Layers;
use super::policy::{self, Network, PolicyFile, Rules};
use super::trust::refuse_planted;
use crate::contract::json::{self, Document, PythonEnvironment};
use crate::contract::path::covers;
use crate::contract::{Contract, Source, mistyped};
use crate::error::{Code, Result};
use crate::harness::Harness;
use crate::input;
use crate::os_text;

const CONTRACT_VARIABLE: &str = "AXM_WRITE_CONTRACT";

/// The options of one `run` or `resume`, as they were given.
#[derive(Clone, Default)]
pub struct Request {
    pub workspace: Option<PathBuf>,
    pub harness: Option<OsString>,
    pub policy: Option<OsString>,
    pub contract: Option<PathBuf>,
    /// A contract that is given whole, in place of a file.
    pub contract_text: Option<String>,
    /// That contract was checked when it was bound, and what a run has made since is no typo.
    pub contract_is_bound: bool,
    pub rules: PolicyFile,
    pub enforcement: Option<Mode>,
    pub user: Option<User>,
    pub labels: Vec<(String, String)>,
    /// A key's file, or `none`. No policy can name one.
    pub sign_key: Option<PathBuf>,
    pub no_config: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl std::str::FromStr for User {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = |text: &str| {
            text.parse::<u32>().ok().filter(|&id| id != u32::MAX).ok_or("expected numeric ids")
        };
        let (uid, gid) = text.split_once(':').map_or((text, None), |(uid, gid)| (uid, Some(gid)));
        let uid = id(uid)?;
        let gid = match gid {
            Some(gid) => id(gid)?,
            None => match nix::unistd::User::from_uid(uid.into()) {
                Ok(Some(account)) => account.gid.as_raw(),
                _ => uid,
            },
        };
        Ok(Self { uid, gid })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    #[serde(with = "os_text")]
    pub command: Vec<OsString>,
    /// A harness's name, or the absolute path of its file.
    #[serde(with = "os_text")]
    pub harness: Option<OsString>,
    pub policy: String,
    /// From the policy and the write contract.
    #[serde(deserialize_with = "super::migration::rules")]
    pub policy_rules: Rules,
    /// No option has named a policy, so a config file may choose one.
    pub has_default_policy: bool,
    /// From the config files, as the latest launch read them. No later launch goes by these.
    pub layers: Layers,
    /// The config files are left out.
    pub no_config: bool,
    /// The CLI's own sandbox took the write grants away, and the config files give none back.
    pub is_read_only: bool,
    /// From flags, which a later policy leaves in force.
    #[serde(deserialize_with = "super::migration::rules")]
    pub flag_rules: Rules,
    pub environments: Vec<PythonEnvironment>,
    pub enforcement: Option<Mode>,
    pub user: Option<User>,
    pub labels: BTreeMap<String, String>,
    #[serde(with = "os_text")]
    pub sign_key: Option<PathBuf>,
    /// What `stockade allow` added to the session up to this time is in `flag_rules`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_until: Option<jiff::Timestamp>,
    /// Whether this launch's request named a policy, or a write contract.
    #[serde(skip)]
    pub names_policy: bool,
    #[serde(skip)]
    pub names_contract: bool,
    /// What this launch's request gave as `--secret`.
    #[serde(skip)]
    pub named_secrets: Vec<String>,
    /// Whether this launch's command chooses the CLI's own sandbox.
    #[serde(skip)]
    pub names_cli_sandbox: bool,
    /// Only the CLI's own sandbox kept the session from writing its workspace.
    pub is_read_only_by_cli: bool,
    /// The shim that this launch came through.
    #[serde(skip)]
    pub shim: Option<PathBuf>,
    /// Whether the command is the caller's own, and so may name the caller's descriptors.
    #[serde(skip)]
    pub passes_descriptors: bool,
}

impl Options {
    /// The user that the agent runs as.
    pub fn uid(&self) -> u32 {
        self.user.map_or_else(|| nix::unistd::geteuid().as_raw(), |user| user.uid)
    }

    /// The options of a new session, which has none until a request is applied.
    pub fn new(command: Vec<OsString>, host: &Host) -> Self {
        let harness = command.first().and_then(|program| host.catalog().name_for(program));
        Self { command, harness: harness.map(Into::into), ..Self::default() }
    }

    pub fn rules(&self) -> Rules {
        let mut rules = self.layers.over(self.policy_rules.clone(), &self.workspace);
        rules.layer(self.flag_rules.clone());
        // A host from `stockade allow` comes with no mode.
        if rules.network == Some(Network::None) && !rules.allow_hosts.is_empty() {
            rules.network = Some(Network::Allowlist);
        }
        rules
    }

    /// The name of the policy that is in force.
    pub fn policy_name(&self) -> &str {
        self.layers.policy.as_ref().map_or(&self.policy, |chosen| &chosen.name)
    }

    /// The rules without those of the config files.
    pub fn given_rules(&self) -> Rules {
        let mut rules = self.policy_rules.clone();
        rules.layer(self.flag_rules.clone());
        rules
    }

    /// Takes the model keys and the proxies' passwords out, since options are stored.
    /// `--env KEY=VALUE` becomes `--env KEY`.
    pub fn forget(&mut self, keys: &Keys) {
        for arg in &mut self.command {
            keys.scrub_os(arg);
        }
        let layers = self.layers.all.iter_mut().map(|layer| &mut layer.rules);
        for rules in layers.chain([&mut self.policy_rules, &mut self.flag_rules]) {
            for rule in rules.env.iter_mut().filter(|rule| keys.are_in(rule)) {
                *rule = environment::split(rule).map_or("", |(name, _)| name).into();
            }
            for arg in rules.args.values_mut().flatten() {
                keys.scrub_text(arg);
            }
        }
    }

    pub fn load_harness(&self, host: &Host) -> Result<Option<Harness>> {
        self.harness.as_deref().map(|choice| host.catalog().load(choice)).transpose()
    }

    /// Applies a request and returns its warnings.
    pub fn apply(&mut self, request: Request, host: &Host) -> Result<Vec<String>> {
        let fresh = self.policy.is_empty();
        let named = match (&request.contract, &request.contract_text) {
            (Some(path), _) => Some(read_contract(path, host)?),
            (None, Some(text)) => Some(parse_contract(text.as_bytes(), "the contract", host)?),
            (None, None) => None,
        };
        let inherited = inherited_contract(host)?;
        let mut by_cli = None;
        if fresh && named.is_none() && request.workspace.is_none() {
            by_cli = self.working_dir(request.harness.as_deref(), host);
        }
        if let Some(dir) = request.workspace.as_ref().or(by_cli.as_ref()).filter(|_| fresh) {
            refuse_planted(&host.base(&host.cwd).absolute(dir), "the workspace", host)?;
        }
        let earlier = if fresh { None } else { Some(self.workspace.as_path()) };
        let outer = match (&named, &request.workspace) {
            (Some(named), None) => named.root.clone(),
            _ => host.workspace(request.workspace.as_deref().or(earlier).or(by_cli.as_deref()))?,
        };
        check_roots(&outer, earlier, named.as_ref(), inherited.as_ref())?;
        self.workspace = outer;

        (self.names_policy, self.names_contract) = (request.policy.is_some(), named.is_some());
        if self.names_policy || self.names_contract {
            // Whoever asks for `read-only` on resume does not mean "but for that earlier -w".
            self.flag_rules.contract.grants.retain(|grant| !grant.writes());
            self.is_read_only = false;
        }
        self.no_config |= request.no_config;
        if fresh || request.policy.is_some() {
            let choice = request.policy.as_deref().unwrap_or(OsStr::new("workspace"));
            let file =
                policy::file_of(choice, &host.cwd, host).and_then(|file| file.canonicalize().ok());
            self.policy = file
                .as_ref()
                .map_or(choice, |file| file.as_os_str())
                .to_string_lossy()
                .into_owned();
            self.policy_rules = policy::load(choice, host, &self.workspace)?;
            self.has_default_policy = request.policy.is_none();
            self.environments.clear();
        }
        let mut warnings = Vec::new();
        if let Some(mut named) = named {
            if request.contract_is_bound {
                named.contract.named_protections.clear();
            }
            self.replace_grants(named, &mut warnings);
        }
        if let Some(file) = request.contract.filter(|path| path != Path::new("-")) {
            self.protect(&host.cwd.join(file), host);
        }
        if let Some(inherited) = inherited {
            self.narrow_grants(inherited, &mut warnings);
        }
        self.named_secrets.clone_from(&request.rules.secret);
        let (base, given) = (host.base(&self.workspace), &request.rules);
        let granted = [&given.write[..], &given.write_markdown, &given.read].concat();
        self.flag_rules.layer(request.rules.resolve(base, None)?);
        for path in granted {
            refuse_planted(&base.absolute(&path), "a grant", host)?;
        }
        mistyped::check_protections(
            &self.given_rules().contract,
            host.base(&self.workspace),
            &host.cwd,
        )?;

        if let Some(choice) = request.harness {
            let file = host.catalog().file_of(&choice).map(|file| host.cwd.join(file));
            if let Some(file) = &file {
                self.protect(file, host);
            }
            self.harness =
                if choice == "none" { None } else { Some(file.map_or(choice, Into::into)) };
        }
        self.enforcement = request.enforcement.or(self.enforcement);
        self.user = request.user.or(self.user);
        self.labels.extend(request.labels);
        if let Some(key) = request.sign_key {
            let file = host.base(&host.cwd).absolute(&key);
            self.sign_key = if key == Path::new("none") { None } else { Some(file) };
        }
        Ok(warnings)
    }

    /// The directory that the CLI's own flag names. A harness that does not load is reported later.
    fn working_dir(&mut self, harness: Option<&OsStr>, host: &Host) -> Option<PathBuf> {
        let harness = host.catalog().parse(harness.or(self.harness.as_deref())?).ok()?;
        super::working_dir::choose(&harness, &mut self.command, host)
    }

    pub fn protect(&mut self, file: &Path, host: &Host) {
        super::protections::protect_by_default(
            &mut self.flag_rules.contract,
            host.base(&self.workspace),
            file,
        );
    }

    /// A named contract stands in for the policy's grants in the workspace.
    fn replace_grants(&mut self, named: Document, warnings: &mut Vec<String>) {
        let contract = &mut self.policy_rules.contract;
        let outside = |path| !covers(&self.workspace, path);
        let kept =
            contract.grants.iter().filter(|g| g.source == Source::Policy && outside(&g.path));
        contract.grants = kept.cloned().collect();
        contract.extend(named.contract);
        self.environments = named.environments;
        warnings.extend(named.warnings);
    }

    /// A contract that merely came with the environment can take access away and never add any.
    fn narrow_grants(&mut self, inherited: Document, warnings: &mut Vec<String>) {
        let contract = &mut self.policy_rules.contract;
        let limit = &inherited.contract.grants;
        contract.narrow(limit);
        warnings.extend(inherited.warnings);
        for grant in limit {
            if contract.grant_for(&grant.path).is_none_or(|kept| kept.access < grant.access) {
                let path = grant.path.display();
                warnings.push(format!("{CONTRACT_VARIABLE} cannot widen the policy at {path}"));
            }
        }
        if !inherited.environments.is_empty() {
            let ignored = "its dependency environments are ignored; pass it with --contract";
            warnings.push(format!("{CONTRACT_VARIABLE} cannot widen the policy, so {ignored}"));
        }
        contract.extend(Contract { grants: Vec::new(), ..inherited.contract });
        self.workspace = inherited.root;
    }
}

fn check_roots(
    workspace: &Path,
    earlier: Option<&Path>,
    named: Option<&Document>,
    inherited: Option<&Document>,
) -> Result<()> {
    let differs = |what: &str, root: &Path, remedy| {
        let what =
            format!("{what} is {}, but the workspace is {}", root.display(), workspace.display());
        Err(Code::InvalidWriteContract.error(what, remedy))
    };
    match (earlier, named, inherited) {
        (Some(earlier), ..) if earlier != workspace => differs(
            "the session's root",
            earlier,
            "A session keeps its workspace; start a new run.",
        ),
        (_, Some(named), _) if named.root != workspace => {
            differs("the contract's execution_root", &named.root, "Leave out -C.")
        }
        (.., Some(inherited)) if !covers(workspace, &inherited.root) => differs(
            &format!("the execution_root in {CONTRACT_VARIABLE}"),
            &inherited.root,
            "That variable can only narrow a policy. Name the root with -C, or use --contract.",
        ),
        _ => Ok(()),
    }
}

pub fn parse_contract(input: impl io::Read, origin: &str, host: &Host) -> Result<Document> {
    json::parse(
        &input::read_input(input, origin, Code::InvalidWriteContract)?,
        origin,
        host.base(&host.cwd),
    )
}

fn read_contract(path: &Path, host: &Host) -> Result<Document> {
    if path == Path::new("-") {
        return parse_contract(io::stdin(), "the contract on standard input", host);
    }
    let source = input::read_file(path, Code::InvalidWriteContract)?;
    json::parse(&source, &path.display().to_string(), host.base(&host.cwd))
}

fn inherited_contract(host: &Host) -> Result<Option<Document>> {
    let Some(value) = host.var(CONTRACT_VARIABLE) else { return Ok(None) };
    parse_contract(value.as_encoded_bytes(), CONTRACT_VARIABLE, host).map(Some)
}
