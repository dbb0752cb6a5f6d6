//! What the steps that plan the credentials share, and the ways to lead a tool to the supervisor.

use std::path::{Path, PathBuf};

use super::routes::{Client, Credentials, Route};
use crate::contract::Contract;
use crate::contract::git_config::{self, Setting};
use crate::error::{Context, Result};
use crate::plan::enforcement::Mode;
use crate::plan::environment::Env;
use crate::plan::git::accepted::{Mark, Marks};
use crate::plan::git::user::GitSettings;
use crate::plan::keys::Secret;
use crate::plan::not_carried::NotCarried;
use crate::plan::outside::Outside;
use crate::plan::paths::RunPaths;
use crate::plan::policy::Rules;
use crate::plan::toolchains;
use crate::plan::tools::{Script, Setup};
use crate::plan::trust::Trust;
use crate::plan::upstream::{self, PROXY_VARIABLES, Url};
use crate::text::{self, shell_quote};
use crate::{input, random};

/// Among the wrappers: the authorities that the user trusts, and the run's own certificate.
pub const CERTIFICATES: &str = "certificates.pem";
/// The hidden command that git runs in place of `ssh` and of a signing program.
pub const HELPER_COMMAND: &str = "git-helper";
pub const SSH_ROLE: &str = "ssh";
pub const SIGNING_ROLE: &str = "sign";
/// Gives that command the supervisor's port and the token.
pub const HELPER_VARIABLE: &str = "STOCKADE_CREDENTIALS";
/// Among the wrappers: the git settings that hold for this run only.
const GIT_CONFIG: &str = "gitconfig";
const CA_VARIABLES: [&str; 5] =
    ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"];
const LOOPBACK_NAMES: [&str; 4] = ["127.0.0.1", "localhost", "0.0.0.0", "::1"];
const TOKEN_BYTES: usize = 24;

pub struct Surroundings<'a> {
    pub trust: &'a Trust<'a>,
    /// With its grants and its hidden paths.
    pub contract: &'a Contract,
    pub rules: &'a Rules,
    pub paths: &'a RunPaths,
    /// What `--env` and the policy ask for, which overrides all else.
    pub requested: &'a Env,
    pub mode: Mode,
    /// An option or the policy allows pushes. A config file also serves workspaces with no remote.
    pub needs_pushes: bool,
}

pub struct Planner<'a> {
    pub run: &'a Surroundings<'a>,
    pub env: &'a mut Env,
    pub tools: &'a mut Setup,
    pub credentials: Credentials,
    pub git_config: Vec<Setting>,
}

/// Why a command gets a wrapper.
#[derive(Clone, Copy, PartialEq)]
pub enum Wrap {
    /// It has no setting of its own for a proxy.
    Always,
    /// It has one, and `NO_PROXY` wins over that.
    IfExempt,
}

impl Surroundings<'_> {
    /// The real place of a file that is the user's own: no agent could have written it, and the
    /// user has not hidden it from this run.
    pub fn users_file(&self, file: &Path) -> Option<PathBuf> {
        let real = self.trust.follow(file)?;
        (!self.trust.is_writable(&real) && self.contract.hiding_of(&real).is_none()).then_some(real)
    }

    pub fn read_users_file(&self, file: &Path) -> Option<String> {
        input::read_regular(&self.users_file(file)?)
    }

    /// The marks of the places where this run could change a git config unseen.
    fn unchecked_places(&self) -> Marks {
        let mut marks: Marks =
            self.rules.unprotect.iter().map(|path| Mark::unchecked(path)).collect();
        if self.mode != Mode::Full {
            let writable = self.contract.grants.iter().filter(|grant| grant.writes());
            marks.extend(writable.map(|grant| Mark::unchecked(&grant.path)));
        }
        marks
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        Some(self.trust.host.var(name)?.to_str()?.to_owned())
    }
}

impl<'a> Planner<'a> {
    pub fn new(run: &'a Surroundings, env: &'a mut Env, tools: &'a mut Setup) -> Result<Self> {
        let token = text::hex(&random::bytes::<TOKEN_BYTES>().step("get random bytes")?);
        let credentials = Credentials {
            token: Secret(token),
            branches: run.rules.allow_push.clone(),
            marks: run.unchecked_places(),
            ..Credentials::default()
        };
        Ok(Self { run, env, tools, credentials, git_config: Vec::new() })
    }

    /// Returns the client's number.
    pub fn add_client(&mut self, name: &str, proxy: Option<Secret>, routes: Vec<Route>) -> usize {
        for route in &routes {
            self.tools.abilities.push(format!("your credential for {name} at {}", route.url));
        }
        self.credentials.clients.push(Client { name: name.into(), proxy, routes });
        self.credentials.clients.len() - 1
    }

    /// The proxy through which this client's requests get their credentials.
    pub fn proxy(&self, client: usize) -> String {
        format!("http://{client}:{}@127.0.0.1:{}", self.credentials.token.0, self.run.paths.port)
    }

    pub fn address(&self, client: usize, route: usize) -> String {
        self.credentials.address(self.run.paths.port, client, route)
    }

    /// `None` if the client's routes need no TLS.
    pub fn certificates(&self, client: usize) -> Option<String> {
        let has_tls = self.credentials.clients[client].routes.iter().any(|route| route.url.tls);
        has_tls.then(|| self.run.paths.wrappers().join(CERTIFICATES).to_string_lossy().into_owned())
    }

    /// `None` if the template names certificates, and there are none.
    pub fn fill(&self, client: usize, template: &str) -> Option<String> {
        let filled = template.replace("{proxy}", &self.proxy(client));
        if !filled.contains("{certificates}") {
            return Some(filled);
        }
        Some(filled.replace("{certificates}", &self.certificates(client)?))
    }

    /// Sets a variable, unless the user asked for a value.
    pub fn set(&mut self, name: &str, value: String) {
        if !self.run.requested.contains_key(name) {
            self.tools.public.remove(name);
            self.env.insert(name.into(), value.into());
        }
    }

    pub fn announce(&mut self, what: impl ToString, why: &str, remedy: &str) {
        self.tools.omissions.announce(NotCarried::new(what.to_string(), why, remedy));
    }

    pub fn configure_git(&mut self, name: &str, value: &str) {
        self.git_config.extend(Setting::named(name, value));
    }

    /// Puts a script before `command` on PATH, which sets the usual variables for a proxy.
    pub fn wrap(&mut self, client: usize, command: &str, why: Wrap) {
        let routes = &self.credentials.clients[client].routes;
        let urls: Vec<Url> = routes.iter().map(|route| route.url.clone()).collect();
        let exempts = |list: &str| urls.iter().any(|url| upstream::is_exempt(list, url));
        let lists = ["NO_PROXY", "no_proxy"].iter().filter_map(|name| self.env.get(*name));
        let is_exempt = lists.into_iter().any(|list| exempts(&list.to_string_lossy()));
        if why == Wrap::IfExempt && !is_exempt {
            return;
        }
        let search = self.env.get("PATH").cloned().unwrap_or_default();
        let workspace = self.run.trust.workspace;
        let Ok(program) = toolchains::find_program(command.as_ref(), &search, workspace) else {
            return;
        };

        // The supervisor applies the user's own list, so only the run's own servers stay exempt.
        let own: Vec<_> = LOOPBACK_NAMES.into_iter().filter(|name| !exempts(name)).collect();
        let mut variables = vec![("NO_PROXY", own.join(",")), ("no_proxy", own.join(","))];
        for name in PROXY_VARIABLES {
            let is_for = |url: &Url| {
                name.eq_ignore_ascii_case(if url.tls { "HTTPS_PROXY" } else { "HTTP_PROXY" })
            };
            if self.env.contains_key(name) || why == Wrap::Always && urls.iter().any(is_for) {
                variables.push((name, self.proxy(client)));
            }
        }
        if let Some(file) = self.certificates(client) {
            variables.push(("SSL_CERT_FILE", file.clone()));
            variables.push(("CURL_CA_BUNDLE", file.clone()));
            variables.push(("NODE_EXTRA_CA_CERTS", file));
        }
        let mut content = String::from("#!/bin/sh\n");
        for (name, value) in variables {
            content.push_str(&format!("export {name}={}\n", shell_quote(&value)));
        }
        content.push_str(&format!("exec {} \"$@\"\n", shell_quote(&program.to_string_lossy())));
        self.add_script(command, content);
    }

    /// Writes a script that has stockade stand in for `program`, a line of shell. Returns its path.
    pub fn add_helper(&mut self, role: &str, program: &str) -> String {
        let own = self.env.get("STOCKADE_BIN").cloned().unwrap_or_default();
        let access = format!("{}:{}", self.run.paths.port, self.credentials.token.0);
        let (own, program) = (shell_quote(&own.to_string_lossy()), shell_quote(program));
        let name = format!("stockade-{role}");
        let call = format!("{own} {HELPER_COMMAND} {role} {program} \"$@\"");
        self.add_script(&name, format!("#!/bin/sh\n{HELPER_VARIABLE}={access} exec {call}\n"));
        self.run.paths.wrappers().join(name).to_string_lossy().into_owned()
    }

    fn add_script(&mut self, name: &str, content: String) {
        if !self.tools.scripts.iter().any(|script| script.command == name) {
            self.tools.scripts.push(Script { command: name.into(), content: content.into() });
        }
    }

    pub fn finish(mut self, git: &mut GitSettings) -> Credentials {
        if self.credentials.is_empty() {
            return self.credentials;
        }
        let run = self.run;
        if !self.git_config.is_empty() {
            self.add_script(GIT_CONFIG, git_config::render(&self.git_config));
            git.include(&run.paths.wrappers().join(GIT_CONFIG), run.trust.host);
        }
        // The launch fills it, once it has made the certificate.
        self.add_script(CERTIFICATES, String::new());
        let named = CA_VARIABLES.iter().filter_map(|name| run.trust.host.dir(name));
        let mut files = std::mem::take(&mut self.credentials.ca_files);
        files.extend(named.chain(self.tools.certificates.iter().cloned()));
        files.retain(|file| {
            run.read_users_file(file).is_some_and(|text| text.contains("BEGIN CERTIFICATE"))
        });
        self.credentials.ca_files = files;
        self.credentials.outside = Outside::of(run.trust);
        self.credentials
    }
}
