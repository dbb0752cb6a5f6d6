//! The keys of git's config, and the variables, that make git run something.

use crate::contract::git_config::Setting;
use crate::plan::host::Host;

/// How git uses a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A line for the shell.
    Line,
    /// A program's name or path, which may hold spaces.
    Program,
    Hooks,
    /// A directory of programs, or of hooks for new repositories.
    Directory,
}

pub struct Runnable {
    /// The key or the variable. A subsection is left out, since it may be a URL with a password.
    pub name: String,
    pub kind: Kind,
    pub value: String,
}

/// The hooks of githooks(5).
pub const HOOKS: &[&str] = &[
    "applypatch-msg",
    "commit-msg",
    "fsmonitor-watchman",
    "p4-changelist",
    "p4-post-changelist",
    "p4-pre-submit",
    "p4-prepare-changelist",
    "post-applypatch",
    "post-checkout",
    "post-commit",
    "post-index-change",
    "post-merge",
    "post-receive",
    "post-rewrite",
    "post-update",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "pre-receive",
    "prepare-commit-msg",
    "proc-receive",
    "push-to-checkout",
    "reference-transaction",
    "sendemail-validate",
    "update",
];

const VARIABLES: &[(&str, Kind)] = &[
    ("EDITOR", Kind::Line),
    ("GIT_ASKPASS", Kind::Program),
    ("GIT_EDITOR", Kind::Line),
    ("GIT_EXEC_PATH", Kind::Directory),
    ("GIT_EXTERNAL_DIFF", Kind::Line),
    ("GIT_PAGER", Kind::Line),
    ("GIT_PROXY_COMMAND", Kind::Program),
    ("GIT_SEQUENCE_EDITOR", Kind::Line),
    ("GIT_SSH", Kind::Program),
    ("GIT_SSH_COMMAND", Kind::Line),
    ("GIT_TEMPLATE_DIR", Kind::Directory),
    ("PAGER", Kind::Line),
    ("SSH_ASKPASS", Kind::Program),
    ("VISUAL", Kind::Line),
];

pub fn in_variables(host: &Host) -> impl Iterator<Item = Runnable> {
    VARIABLES.iter().filter_map(|&(name, kind)| {
        let value = host.var(name)?.to_string_lossy().into_owned();
        Some(Runnable { name: name.into(), kind, value })
    })
}

pub fn in_setting(setting: &Setting) -> Option<Runnable> {
    // In the old form `[filter.name]`, the subsection is part of the section's name.
    let section = setting.section.split('.').next()?;
    let (key, value) = (setting.key.as_str(), setting.value.as_str());
    let (kind, value) = match (section, key) {
        ("core", "hookspath") => (Kind::Hooks, value),
        ("init", "templatedir") => (Kind::Directory, value),
        ("core", "askpass")
        | ("gpg", "program")
        | ("sendemail", "smtpserver")
        | ("browser" | "difftool" | "man" | "mergetool", "path") => (Kind::Program, value),
        // Without the mark, these name one of git's own commands.
        ("alias", _) | ("submodule", "update") => (Kind::Line, value.strip_prefix('!')?),
        ("credential", "helper") => (Kind::Line, value.trim_start_matches('!')),
        ("remote", "url" | "pushurl") => (Kind::Line, value.strip_prefix("ext::")?),
        ("core", "alternaterefscommand" | "editor" | "fsmonitor" | "gitproxy")
        | ("core", "pager" | "sshcommand")
        | ("browser" | "difftool" | "guitool" | "man" | "mergetool" | "trailer", "cmd")
        | ("diff" | "hook" | "tar" | "trailer", "command")
        | ("diff", "external" | "textconv")
        | ("filter", "clean" | "process" | "smudge")
        | ("gc", "recentobjectshook")
        | ("gpg", "defaultkeycommand")
        | ("imap", "tunnel")
        | ("instaweb", "httpd")
        | ("interactive", "difffilter")
        | ("lfs", "clean" | "path" | "smudge")
        | ("merge", "driver")
        | ("pager", _)
        | ("remote", "receivepack" | "uploadpack")
        | ("sendemail", "cccmd" | "headercmd" | "sendmailcmd" | "tocmd")
        | ("sequence", "editor")
        | ("uploadpack", "packobjectshook") => (Kind::Line, value),
        _ => return None,
    };
    if value.is_empty() {
        return None;
    }
    Some(Runnable { name: format!("{section}.{key}"), kind, value: value.into() })
}
