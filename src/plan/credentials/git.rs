//! Plans fetching from the repository's own remotes and pushing to them, over HTTP and ssh.

use std::os::unix::fs::PermissionsExt;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::netrc;
use super::planner::{Planner, SSH_ROLE, Wrap};
use super::remotes::{Remote, Repository};
use super::routes::{Header, Purpose, Route, STAND_IN, Source, Ssh, SshRemote};
use crate::contract::git_config::{self, Setting};
use crate::error::{Code, Result};
use crate::harness::glob;
use crate::plan::git::accepted::{self, Mark};
use crate::plan::git::own::OwnRepository;
use crate::plan::git::user::GitSettings;
use crate::plan::keys::Secret;
use crate::plan::outside::{self, runs_writable};
use crate::plan::upstream::Url;
use crate::text::{clip, shell_quote};

/// With one of these, git reaches a server in a way that the supervisor cannot.
const UNSUPPORTED: [&str; 4] = ["cookiefile", "pinnedpubkey", "sslcert", "sslverify"];
/// The run's git asks for a password only where the supervisor added none. This says why, and keeps
/// git from asking on the agent's terminal.
const EXPLAINING_HELPER: &str = "!echo 'stockade: your credential is used here only to fetch, and to \
    push the branches that --allow-push names' >&2; echo quit=1; :";

pub fn plan(planner: &mut Planner, git: &GitSettings, repository: Option<&Repository>) {
    let Some(repository) = repository else { return };
    if !repository.settings.iter().any(accepted::is_url) {
        return;
    }
    let users = git.in_force();
    let all = [git_config::read("/etc/gitconfig".as_ref()), users.clone()].concat();
    let state_dir = &planner.run.trust.host.state_dir;
    let (mut routes, mut over_ssh) = (Vec::new(), Vec::new());
    for remote in repository.remotes(&all) {
        let (route, ssh) =
            (http_route(planner, &remote, repository, &users, &all), remote.over_ssh());
        if accepted::is_users(&repository.dir, &remote.written, state_dir) {
            planner.credentials.marks.push(Mark::accepted(&repository.dir, &remote.written));
        }
        if accepted::is_accepted(
            &repository.dir,
            &remote.written,
            planner.run.trust.workspace,
            state_dir,
        ) {
            routes.extend(route);
            over_ssh.extend(ssh);
        } else if route.is_some() || ssh.is_some() {
            let what = format!("your credential for {}", clip(&remote.what, 100));
            let remedy = "If it is yours, accept it with `stockade trust`.";
            planner.announce(what, "a run may have added that URL", remedy);
        }
    }
    let own = OwnRepository::of_workspace(planner.run.trust.workspace).map(|own| own.common());
    planner.credentials.objects = Some(own.as_ref().unwrap_or(&repository.dir).join("objects"));
    if !routes.is_empty() {
        lead_http(planner, routes, &all);
    }
    if !over_ssh.is_empty() {
        lead_ssh(planner, over_ssh, repository, &all);
    }
}

pub fn check_pushes(planner: &Planner) -> Result<()> {
    if planner.credentials.branches.is_empty() || planner.credentials.takes_pushes() {
        return Ok(());
    }
    Err(Code::InvalidArguments.error(
        "--allow-push cannot be held: stockade has a credential for none of this repository's remotes",
        "Leave it out, and see `stockade --dry-run` for the reason. A push that needs no credential of yours is not checked.",
    ))
}

/// The URL that a setting is for, if it names one. A `*` in its host stands for one label of `url`'s.
fn scope_of(setting: &Setting, url: &Url) -> Option<Url> {
    let mut scope = Url::parse(&setting.subsection).ok()?;
    if glob::matches(&scope.host.replace('.', "/"), url.host.replace('.', "/").as_ref(), None) {
        scope.host.clone_from(&url.host);
    }
    Some(scope)
}

/// The settings under `http` that hold for `url`.
fn http_settings<'a>(all: &'a [Setting], url: &Url) -> impl Iterator<Item = &'a Setting> {
    let holds = |it: &&Setting| {
        it.subsection.is_empty() || scope_of(it, url).is_some_and(|scope| scope.covers(url))
    };
    all.iter().filter(|it| it.section == "http").filter(holds)
}

/// The headers that the user's settings add to each request for `url`.
fn extra_headers(users: &[Setting], url: &Url) -> Vec<Header> {
    let mut headers = Vec::new();
    for setting in http_settings(users, url).filter(|it| it.key == "extraheader") {
        match setting.value.split_once(':') {
            Some((name, value)) => {
                headers
                    .push(Header { name: name.trim().into(), value: Secret(value.trim().into()) });
            }
            None => headers.clear(),
        }
    }
    headers
}

fn is_program(setting: &Setting) -> bool {
    matches!((&*setting.section, &*setting.key), ("credential", "helper") | ("core", "askpass"))
}

/// The lines of shell that `git credential` may run for `url`.
fn helpers_for(planner: &Planner, settings: &[Setting], url: &Url) -> Vec<String> {
    let is_for_url = |it: &&Setting| scope_of(it, url).is_none_or(|scope| scope.host == url.host);
    let mut lines = Vec::new();
    for setting in
        settings.iter().filter(|it| is_program(it) && !it.value.is_empty()).filter(is_for_url)
    {
        lines.push(match setting.value.strip_prefix('!') {
            Some(line) => line.into(),
            None if setting.section == "core" || setting.value.starts_with('/') => {
                setting.value.clone()
            }
            None => format!("git-credential-{}", setting.value),
        });
    }
    for name in ["GIT_ASKPASS", "SSH_ASKPASS"] {
        lines.extend(
            planner.run.variable(name).filter(|it| !it.is_empty()).map(|it| shell_quote(&it)),
        );
    }
    lines
}

/// What the repository says of which account to use. `None` if it names a program of its own, or
/// if a run could have written it.
fn choice_of_account(planner: &Planner, repository: &Repository) -> Option<Vec<Setting>> {
    let own: Vec<_> =
        repository.settings.iter().filter(|it| it.section == "credential").cloned().collect();
    let is_plain =
        |it: &Setting| it.key != "helper" || ["", "cache", "store"].contains(&&*it.value);
    let is_checked = accepted::was_always_checked(
        &repository.dir.join("config"),
        &planner.run.trust.host.state_dir,
    );
    (own.is_empty() || is_checked && own.iter().all(is_plain)).then_some(own)
}

/// `None` if the remote is not for HTTP, or if the user has no credential that the run lacks.
fn http_route(
    planner: &mut Planner,
    remote: &Remote,
    repository: &Repository,
    users: &[Setting],
    all: &[Setting],
) -> Option<Route> {
    let url = Url::parse(&remote.url).ok()?;
    if accepted::holds_password(&remote.written.value) || repository.has("http", "extraheader") {
        return None;
    }
    let Some(own) = choice_of_account(planner, repository) else {
        let remedy =
            "Put them in `~/.gitconfig`, where `includeIf` can tie them to this repository.";
        planner.announce("the repository's own credential.helper and its kin", NOT_RUN, remedy);
        return None;
    };
    let headers = extra_headers(users, &url);
    let mut asked_about = remote.url.clone();
    if !accepted::holds_password(&remote.url)
        && let Some((user, password)) = netrc::login(planner.run, &url.host)
    {
        let [user, password] =
            [&user, &password].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
        asked_about =
            format!("{url}{}", url.path).replacen("://", &format!("://{user}:{password}@"), 1);
    }
    let programs = helpers_for(planner, &[all, &own].concat(), &url);
    let has_own_login = asked_about != remote.url || url.credentials.is_some();
    if headers.is_empty() && programs.is_empty() && !has_own_login {
        return None;
    }

    let what = format!("your credential for {}", clip(&remote.what, 100));
    let is_unsupported = |it: &&Setting| UNSUPPORTED.contains(&&*it.key) && it.value != "true";
    if let Some(setting) = http_settings(all, &url).find(is_unsupported) {
        let why = format!("stockade cannot apply `http.{}`", setting.key);
        planner.announce(what, &why, "Fetch and push outside.");
        return None;
    }
    if programs
        .iter()
        .map(String::as_str)
        .chain(["git"])
        .any(|line| runs_writable(planner.run.trust, line))
    {
        let remedy = "Keep the helper outside the workspace and the write grants.";
        planner.announce(what, "an agent can write your credential helper", remedy);
        return None;
    }
    let for_helper =
        users.iter().chain(&own).filter(|it| it.section == "credential" || is_program(it));
    let settings = for_helper.map(|it| (it.full_name(), Secret(it.value.clone()))).collect();
    Some(Route {
        url: Url { credentials: None, ..url },
        purpose: Purpose::Git { takes_pushes: remote.takes_pushes },
        source: Source::Git { headers, url: Secret(asked_about), settings },
    })
}

const NOT_RUN: &str = "stockade runs no program that a repository's config names";

fn lead_http(planner: &mut Planner, mut routes: Vec<Route>, all: &[Setting]) {
    // The first route that fits is used, and two remotes may have one URL.
    routes.sort_by_key(|route| !matches!(route.purpose, Purpose::Git { takes_pushes: true }));
    let urls: Vec<Url> = routes.iter().map(|route| route.url.clone()).collect();
    let mut proxy = None;
    for setting in urls.iter().flat_map(|url| http_settings(all, url)) {
        if setting.key == "proxy" && !setting.value.is_empty() {
            proxy = Some(Secret(setting.value.clone()));
        } else if setting.key == "sslcainfo" {
            let host = planner.run.trust.host;
            planner
                .credentials
                .ca_files
                .push(host.base(&host.home).absolute(setting.value.as_ref()));
        }
    }
    let client = planner.add_client("git", proxy, routes);
    let (proxy, certificates) = (planner.proxy(client), planner.certificates(client));
    for url in urls {
        // Git LFS adds `.git` to a URL that lacks it.
        let bare = url.path.trim_end_matches(".git");
        for scope in [format!("{url}{bare}"), format!("{url}{bare}.git")] {
            planner.configure_git(&format!("http.{scope}.proxy"), &proxy);
            planner.configure_git(&format!("http.{scope}.proxyAuthMethod"), "basic");
            planner.configure_git(&format!("credential.{scope}.helper"), EXPLAINING_HELPER);
            if let Some(file) = &certificates {
                planner.configure_git(&format!("http.{scope}.sslCAInfo"), file);
            }
        }
        // Once a server has asked for a password, Git LFS sends no request without one.
        let stand_in = format!("Authorization: Bearer {STAND_IN}");
        planner.configure_git(&format!("http.{url}{bare}.git/info/lfs.extraHeader"), &stand_in);
        // Git LFS looks for certificates by the host alone.
        if let Some(file) = &certificates {
            planner.configure_git(&format!("http.{url}/.sslCAInfo"), file);
        }
    }
    if let Some(file) = certificates
        && planner.env.contains_key("GIT_SSL_CAINFO")
    {
        planner.set("GIT_SSL_CAINFO", file);
    }
    planner.wrap(client, "git", Wrap::IfExempt);
}

fn lead_ssh(
    planner: &mut Planner,
    remotes: Vec<SshRemote>,
    repository: &Repository,
    all: &[Setting],
) {
    let run = planner.run;
    let keys = run.trust.host.home.join(".ssh");
    let has_own_way = ["SSH_AUTH_SOCK", "GIT_SSH_COMMAND", "GIT_SSH"]
        .iter()
        .any(|name| run.requested.contains_key(*name))
        || run
            .contract
            .grants
            .iter()
            .any(|it| it.source.is_explicit() && it.path.starts_with(&keys));
    if has_own_way || run.contract.hiding_of(&keys).is_some() {
        return;
    }
    if repository.has("core", "sshcommand") {
        let remedy = "Put it in `~/.gitconfig`, where `includeIf` can tie it to this repository.";
        return planner.announce("the repository's own core.sshCommand", NOT_RUN, remedy);
    }
    let in_config = all.iter().rfind(|it| it.section == "core" && it.key == "sshcommand");
    let in_config = in_config.map(|setting| setting.value.clone());
    let command = run.variable("GIT_SSH_COMMAND").or(in_config.clone());
    let command = command.or(run.variable("GIT_SSH").map(|it| shell_quote(&it)));
    let command = command.unwrap_or("ssh".into());
    if has_writable_ssh(planner, &command) {
        let remedy = "Keep them outside the workspace and the write grants.";
        return planner.announce(
            "your ssh keys",
            "an agent can write ssh's command or settings",
            remedy,
        );
    }
    for remote in &remotes {
        planner.tools.abilities.push(format!("your ssh keys for {}", remote.host()));
    }
    let helper = planner.add_helper(SSH_ROLE, in_config.as_deref().unwrap_or("ssh"));
    planner.configure_git("core.sshCommand", &shell_quote(&helper));
    planner.configure_git("ssh.variant", "ssh");
    planner.credentials.ssh = Some(Ssh { command, remotes });
}

fn has_writable_ssh(planner: &Planner, command: &str) -> bool {
    let trust = planner.run.trust;
    // Unless it is given a file, ssh finds its settings through the password database.
    let mut home = trust.host.home.clone();
    if !command.contains("-F")
        && let Ok(Some(user)) = nix::unistd::User::from_uid(nix::unistd::getuid())
    {
        home = user.dir;
    }
    let mut files = outside::programs_of(trust, command);
    files.retain(|file| !file.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0));
    files.extend([&home, &trust.host.home].map(|home| home.join(".ssh/config")));
    runs_writable(trust, command)
        || outside::has_writable_settings(trust, &home.join(".ssh"), files)
}
