//! One call of a CLI: what the user's arguments ask for, the checks that keep its session
//! recorded, and the edits that name the native session.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::argv::{self, Args, Item};
use super::definition::Harness;
use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Interactive,
    Headless,
    /// A client drives the CLI and decides when sessions begin.
    Served,
    /// `--version`, `mcp list` and the like, which have no session.
    Utility,
}

/// The earlier session that the user's arguments ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    Latest,
    Id(String),
    /// The CLI would show a list.
    Picker,
}

#[derive(Clone)]
pub struct Invocation<'a> {
    pub harness: &'a Harness,
    /// The command, with any wrapper.
    pub program: Vec<OsString>,
    pub args: Args,
}

impl<'a> Invocation<'a> {
    pub fn new(harness: &'a Harness, argv: &[OsString]) -> Self {
        let (program, args) = argv.split_at(argv::program_len(harness, argv).min(argv.len()));
        Self { harness, program: program.to_vec(), args: Args::parse(&harness.syntax, args) }
    }

    pub fn argv(&self) -> Vec<OsString> {
        [self.program.clone(), self.args.to_vec()].concat()
    }

    pub fn mode(&self) -> Mode {
        let syntax = &self.harness.syntax;
        let has = |names| self.args.find(names).is_some();
        let headless_flag =
            self.is_streamed() || self.args.items.iter().any(|item| item.is_flag(&syntax.headless));
        match self.args.find(&syntax.utility).map(|at| &self.args.items[at]) {
            // After a headless flag, a word such as `doctor` is the prompt.
            Some(item) if item.flag.is_some() || !headless_flag => Mode::Utility,
            _ if has(&syntax.served) => Mode::Served,
            _ if headless_flag || has(&syntax.headless) || syntax.headless.is_empty() => {
                Mode::Headless
            }
            _ => Mode::Interactive,
        }
    }

    /// Whether a program sends the turns, one after another, as an SDK does.
    pub fn is_streamed(&self) -> bool {
        self.args.find(&self.harness.syntax.streamed).is_some()
    }

    /// Where a resume subcommand stands or would go: the first word after the headless one.
    fn resume_slot(&self) -> usize {
        let (items, syntax) = (&self.args.items, &self.harness.syntax);
        let headless = self.args.words().next().filter(|&at| items[at].is_word(&syntax.headless));
        let start = headless.map_or(0, |at| at + 1);
        // A list flag would swallow words placed after it.
        let stops = |&at: &usize| items[at].flag.is_none() || items[at].is_flag(&syntax.list_flags);
        (start..items.len()).find(stops).unwrap_or(items.len())
    }

    fn resume_word(&self, names: &[String]) -> Option<usize> {
        let at = self.args.words().find(|&at| at >= self.resume_slot())?;
        self.args.items[at].is_word(names).then_some(at)
    }

    pub fn wanted(&self) -> Result<Option<Wanted>> {
        let (resume, items) = (&self.harness.resume, &self.args.items);
        let named = match self.resume_word(&resume.by_id) {
            Some(word) => Some(self.args.words().find(|&at| at > word).map(|at| &items[at])),
            None => items.iter().rfind(|item| item.is_flag(&resume.by_id)).map(Some),
        };
        let latest = items.iter().any(|item| item.is_flag(&resume.latest));
        // After a subcommand and its "latest" flag, the next word is the prompt.
        let named_by_flag = named.flatten().is_some_and(|item| item.flag.is_some());
        let is_latest = |id: &OsStr| resume.latest_ids.iter().any(|word| id == word.as_str());
        Ok(match named.map(|item| item.and_then(|item| item.value.as_deref())) {
            _ if self.mode() == Mode::Utility => None,
            _ if latest && !named_by_flag => Some(Wanted::Latest),
            None => None,
            Some(id) if is_latest(id.unwrap_or_default()) => Some(Wanted::Latest),
            Some(None) => Some(Wanted::Picker),
            Some(Some(id))
                if id.as_bytes().contains(&b'/') || id.as_bytes().ends_with(b".jsonl") =>
            {
                let what = format!("resuming the file `{}` writes outside the store", id.display());
                return Err(disabled(&what, "Resume by session id instead."));
            }
            Some(Some(id)) => Some(Wanted::Id(id.to_string_lossy().into_owned())),
        })
    }

    pub fn forks(&self) -> bool {
        let fork = &self.harness.resume.fork;
        self.resume_word(fork).is_some() || self.args.items.iter().any(|item| item.is_flag(fork))
    }

    /// Makes the CLI continue exactly session `id`, however the user asked for it.
    /// `elsewhere` holds the arguments for a session that began in another directory.
    pub fn resume(&mut self, id: &str, elsewhere: &[String]) {
        let Harness { resume, syntax, .. } = self.harness;
        let latest = !self.args.take(&resume.latest).is_empty();
        self.args.take(&resume.by_id);
        let differs = self.mode() == Mode::Interactive && !resume.interactive_args.is_empty();
        let args = with_id(if differs { &resume.interactive_args } else { &resume.args }, id);
        if let Some(word) = self.resume_word(&resume.by_id) {
            // After a "latest" flag, the next word is the prompt and no id.
            let next = self.args.words().find(|&at| at > word);
            if let Some(at) = next
                && !latest
            {
                self.args.items.remove(at);
            }
            self.args.insert(word + 1, syntax, &[id]);
        } else if args.first().is_some_and(|arg| arg.starts_with('-')) {
            self.args.push(syntax, &args);
        } else {
            self.args.insert(self.resume_slot(), syntax, &args);
        }
        if self.args.find(elsewhere).is_none() {
            self.args.insert(0, syntax, elsewhere);
        }
    }

    /// The arguments that give a new session its id, as `--session-id` does.
    fn naming_items(&self) -> impl Iterator<Item = &Item> {
        let Harness { identity, syntax, .. } = self.harness;
        let items = Args::parse(syntax, &identity.args).items.into_iter();
        let flags: Vec<_> = items.filter_map(|item| item.flag).collect();
        self.args.items.iter().filter(move |item| item.is_flag(&flags))
    }

    /// The id that the user chose for a new session, if it has the form of a minted one.
    pub fn chosen_id(&self) -> Option<&str> {
        let id = self.naming_items().last()?.text()?;
        let uuid = id.strip_prefix(&self.harness.identity.prefix)?;
        uuid.parse::<uuid::fmt::Hyphenated>().is_ok().then_some(id)
    }

    /// Makes the CLI use `id` for the session that it is about to create.
    pub fn mint(&mut self, id: &str) -> Result<()> {
        if let Some(item) = self.naming_items().find(|item| item.text() != Some(id)) {
            let flag = item.flag.as_deref().unwrap_or_default();
            let what = format!("`{flag}` in the arguments would override the session's id");
            return Err(disabled(
                &what,
                "Give it one UUID, among the CLI's own arguments. Or remove it.",
            ));
        }
        if self.naming_items().next().is_none() {
            self.args.push(&self.harness.syntax, &with_id(&self.harness.identity.args, id));
        }
        Ok(())
    }

    /// Refuses arguments that turn the session record off or move it. `origin` says whose they are.
    pub fn check(&self, origin: &str, home: &Path, workspace: &Path) -> Result<()> {
        let harness = self.harness;
        let argv = self.argv();
        for arg in &argv[1..] {
            let name = arg.as_bytes().split(|&byte| byte == b'=').next().unwrap_or_default();
            let forbidden = |token: &&String| [name, arg.as_bytes()].contains(&token.as_bytes());
            if let Some(token) = harness.forbidden_args.iter().find(forbidden) {
                return Err(forbidden_token(token, origin));
            }
        }
        let command = self.args.find(&harness.forbidden_commands);
        if let Some(at) = command
            && self.mode() != Mode::Headless
        {
            return Err(forbidden_token(self.args.items[at].text().unwrap_or_default(), origin));
        }
        for flag in harness.store_env.keys().filter(|name| name.starts_with("--")) {
            for (at, arg) in argv.iter().enumerate() {
                let value = match arg.as_bytes().strip_prefix(flag.as_bytes()) {
                    Some([]) => argv.get(at + 1).map_or(OsStr::new(""), OsString::as_os_str),
                    Some([b'=', value @ ..]) => OsStr::from_bytes(value),
                    _ => continue,
                };
                check_store_path(harness, flag, value, origin, home, workspace)?;
            }
        }
        Ok(())
    }

    /// Refuses a last flag that lacks its value, which would swallow the first added argument.
    pub fn check_complete(&self) -> Result<()> {
        let last = self.args.items.last().filter(|item| item.value.is_none());
        match last.filter(|item| item.is_flag(&self.harness.syntax.value_flags)) {
            Some(item) => Err(Code::InvalidArguments.error(
                format!("`{}` has no value", item.flag.as_deref().unwrap_or_default()),
                "Give it one, or remove it.",
            )),
            None => Ok(()),
        }
    }
}

/// Refuses a variable, set on purpose, that turns the session record off or moves it.
pub fn check_variable(
    harness: &Harness,
    name: &str,
    value: &OsStr,
    home: &Path,
    workspace: &Path,
) -> Result<()> {
    let origin = "--env or the policy's env";
    if value.is_empty() {
        return Ok(());
    }
    if harness.forbidden_env.iter().any(|forbidden| forbidden == name) && value != "0" {
        return Err(forbidden_token(name, origin));
    }
    check_store_path(harness, name, value, origin, home, workspace)
}

fn check_store_path(
    harness: &Harness,
    name: &str,
    value: &OsStr,
    origin: &str,
    home: &Path,
    workspace: &Path,
) -> Result<()> {
    match harness.store_env.get(name) {
        Some(declared) if normalise(&workspace.join(value)) != home.join(declared) => {
            let what =
                format!("`{name}` in {origin} moves the session store to {}", value.display());
            Err(disabled(&what, format!("Remove it; it must be ~/{declared} in the private HOME.")))
        }
        _ => Ok(()),
    }
}

fn normalise(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, part| {
        if part == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(part);
        }
        normal
    })
}

fn with_id(args: &[String], id: &str) -> Vec<String> {
    args.iter().map(|arg| arg.replace("{id}", id)).collect()
}

fn forbidden_token(token: &str, origin: &str) -> Error {
    let what = format!("`{token}` in {origin} would keep the session out of stockade's record");
    disabled(&what, "Remove it, or run with `--harness none` and get a receipt without usage.")
}

fn disabled(what: &str, remedy: impl std::fmt::Display) -> Error {
    Code::HarnessSessionPersistenceDisabled.error(what, remedy)
}
