//! Brings in what a setting names: a copy of a file that git reads, and a grant for what it runs.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

use super::planner::{MAX_SIZE, Origin, Planner, place_of_copy, unreadable};
use super::programs::{Opening, is_secret_file};
use crate::contract::git_config::Setting;
use crate::files::dir::{self, Dir};
use crate::plan::git::programs::{self, Kind, Runnable};
use crate::plan::git::screen;
use crate::plan::git::scripts::Scripts;
use crate::plan::not_carried::NotCarried;
use crate::plan::tools::Link;

/// Files without which git goes on, and gives another result.
const RULE_FILES: &[&str] = &["core.attributesfile", "core.excludesfile", "mailmap.file"];
const OTHER_FILES: &[&str] = &[
    "blame.ignorerevsfile",
    "commit.template",
    "diff.orderfile",
    "format.signaturefile",
    "fsck.skiplist",
    "gpg.allowedsignersfile",
    "gpg.revocationfile",
    "http.proxysslcainfo",
    "http.sslcainfo",
];
/// Their programs are there to use a key, which the run does not get.
const KEY_USERS: &[&str] = &["core.gitproxy", "core.sshcommand", "gpg.", "imap.", "sendemail."];

/// What stands for `setting` in the copy.
pub fn bring_in(planner: &mut Planner, mut setting: Setting, origin: Origin) -> Vec<Setting> {
    let name = screen::name(&setting);
    if ["http.proxy", "remote.proxy"].contains(&&*name) {
        return Vec::from_iter(proxy(planner, setting, origin));
    }
    let runnable = programs::in_setting(&setting);
    if let Some(Runnable { kind: Kind::Line, value, .. }) = &runnable {
        let trust = planner.run.trust;
        let mut all_run = true;
        for script in Scripts::new(trust.host, trust.workspace, &[]).of_line(value) {
            all_run &= open(planner, &script, &name, origin);
        }
        let required = if all_run { None } else { require_filter(&setting) };
        return [setting].into_iter().chain(required).collect();
    }
    // A relative path means the same in the run.
    if !setting.value.starts_with(['/', '~']) && !setting.value.starts_with("%(prefix)/") {
        return vec![setting];
    }
    let path = planner.expand(&setting.value, "/".as_ref());
    let is_rule_file = RULE_FILES.contains(&&*name);
    let is_file = is_rule_file || OTHER_FILES.contains(&&*name);
    if setting.value.starts_with("~/") {
        setting.value = path.to_string_lossy().into_owned();
    }
    if runnable.is_some() {
        open(planner, &path, &name, origin);
        if name == "core.hookspath" {
            warn_of_user(planner, &path, origin);
        }
    } else if name == "gpg.allowedsignersfile"
        && let Some(content) = public_keys(planner, &path, origin)
    {
        let place = place_of_copy(&path);
        planner.add_copy(&path.canonicalize().unwrap_or(path), &place, content.into());
        setting.value = format!("~/{}", place.display());
    } else if is_file && !planner.is_readable(&path) {
        let place = place_of_copy(&path);
        if copy(planner, &path, &place, is_rule_file, origin) {
            setting.value = format!("~/{}", place.display());
        }
    }
    vec![setting]
}

/// The content of a file that only lists public keys. People keep it in `~/.ssh`, from which nothing
/// else is copied.
fn public_keys(planner: &Planner, file: &Path, origin: Origin) -> Option<String> {
    if !origin.is_trusted || planner.is_readable(file) || planner.is_hidden(file) {
        return None;
    }
    let text = String::from_utf8(whole(&planner.run.trust.follow(file)?)?).ok()?;
    let entries =
        text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#'));
    let entries: Vec<_> = entries.collect();
    // Every public key starts with these letters in base64.
    let has_key =
        |line: &&str| line.split_whitespace().skip(2).any(|word| word.starts_with("AAAA"));
    entries.iter().all(has_key).then(|| entries.join("\n") + "\n")
}

/// Git stores a file as it is when a filter fails, unless the filter is required.
pub fn require_filter(setting: &Setting) -> Option<Setting> {
    let required = || Setting { key: "required".into(), value: "true".into(), ..setting.clone() };
    (setting.section == "filter").then(required)
}

/// Copies a file that git reads from its XDG directory when no setting names another.
pub fn copy_default(planner: &mut Planner, name: &str) {
    let file = planner.run.trust.host.config_home().join("git").join(name);
    copy(planner, &file, &Path::new(".config/git").join(name), true, Origin::top(&file));
}

fn copy(planner: &mut Planner, file: &Path, place: &Path, matters: bool, origin: Origin) -> bool {
    if !file.is_file() || planner.is_hidden(file) {
        return false;
    }
    let trust = planner.run.trust;
    let content = match trust.derive(file).filter(|_| origin.is_trusted) {
        None => Err("git's settings name it, in a way that an agent could have chosen"),
        Some(real) if !planner.is_readable(&real) && is_secret_file(&real, &trust.host.home) => {
            Err("git's settings name it, and it may hold a secret")
        }
        Some(real) => whole(&real).ok_or("git's settings name it, and it cannot be copied"),
    };
    match content {
        Ok(content) => {
            planner.add_copy(&file.canonicalize().unwrap_or(file.into()), place, content);
            true
        }
        Err(why) => {
            planner.omit(origin, matters, unreadable(file, why));
            false
        }
    }
}

fn whole(real: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    Dir::open_file_exactly(real).ok()?.take(MAX_SIZE + 1).read_to_end(&mut bytes).ok()?;
    (bytes.len() as u64 <= MAX_SIZE).then_some(bytes)
}

/// Lets git run the program at `path`, or those in it. Returns whether it can run them all.
fn open(planner: &mut Planner, path: &Path, name: &str, origin: Origin) -> bool {
    if !path.exists() || KEY_USERS.iter().any(|user| name.starts_with(user)) {
        return true;
    }
    let trust = planner.run.trust;
    let may_grant = origin.is_trusted && !planner.run.has_json_contract && !planner.is_hidden(path);
    let (reads, shut, why) = if may_grant {
        let is_readable = |path: &Path| planner.is_readable(path);
        let Opening { reads, shut, .. } = Opening::of(path, trust, &is_readable);
        (reads, shut, "it may hold a secret, or an agent could have chosen it")
    } else {
        (Default::default(), vec![path.to_owned()], "nothing grants it")
    };
    for read in reads {
        if !planner.is_readable(&read) && !planner.is_hidden(&read) {
            planner.reads.insert(read);
        }
    }
    let shut: Vec<PathBuf> = shut.into_iter().filter(|it| !planner.is_readable(it)).collect();
    // An alias or an editor that cannot start says so, and changes nothing.
    let matters = ["core.hookspath", "filter.", "hook.", "init.", "merge."]
        .iter()
        .any(|it| name.starts_with(it));
    for path in &shut {
        let why = format!("git's `{name}` needs it, but {why}");
        planner.omit(origin, matters, unreadable(path, why));
    }
    // A shell takes `~` and `$HOME` for the private HOME.
    if let Ok(inner) = path.strip_prefix(&trust.host.home)
        && origin.is_trusted
        && !trust.is_shared(path)
        && !inner.iter().any(|part| part == "..")
    {
        planner.tools.links.push(Link { path: inner.into(), target: path.into() });
    }
    shut.is_empty()
}

/// Git passes over a hook that file permissions keep from it.
fn warn_of_user(planner: &mut Planner, hooks: &Path, origin: Origin) {
    let Some(user) = planner.run.user.filter(|user| user.uid != geteuid().as_raw()) else { return };
    let is_shut = |path: &Path| {
        path.metadata().is_ok_and(|found| {
            let bit = match (found.uid() == user.uid, found.gid() == user.gid) {
                (true, _) => 0o100,
                (_, true) => 0o010,
                _ => 0o001,
            };
            found.mode() & 0o111 != 0 && found.mode() & bit == 0
        })
    };
    let is_out_of_reach = |hook: PathBuf| {
        hook.canonicalize().is_ok_and(|real| real.ancestors().chain(hook.ancestors()).any(is_shut))
    };
    if dir::entries(hooks).map(|entry| entry.path()).any(is_out_of_reach) {
        let why = "the user of --user may not run these hooks, and git commits without them";
        let remedy = "Keep them where that user can run them.";
        planner.omit(origin, true, NotCarried::new(hooks.display(), why, remedy));
    }
}

fn proxy(planner: &mut Planner, setting: Setting, origin: Origin) -> Option<Setting> {
    let name = screen::name(&setting);
    if planner.run.restricts_network {
        let what = format!("{name} in {}", origin.file.display());
        let why = "on a restricted network, git goes through stockade's proxy";
        planner.omit(origin, false, NotCarried::new(what, why, "Set HTTPS_PROXY to yours."));
        return None;
    }
    if origin.is_trusted {
        planner.tools.endpoints.push((name, setting.value.clone()));
    }
    Some(setting)
}
