//! Reads the ref updates with which a push starts, and judges them. `gitprotocol-pack(5)` has the
//! format. Whatever is not understood is refused, so the server reads the same updates.

use std::collections::{HashSet, VecDeque};
use std::path::Path;

use super::Routes;
use super::packets::{self, FLUSH, List};
use crate::harness::glob;
use crate::plan::git::store::{Store, name_from_hex};
use crate::receipt::credentials::PushedRef;
use crate::text::{clip, shell_quote};

pub const NOT_ALLOWED: &str = "pushing with your credential needs --allow-push BRANCH";
const UNREADABLE: &str = "the push cannot be checked: it is signed, or its start is not understood";
/// Those that change nothing but the form of the exchange. Push options, for one, can ask for a merge.
const HARMLESS_CAPABILITIES: [&str; 9] = [
    "agent",
    "atomic",
    "object-format",
    "ofs-delta",
    "quiet",
    "report-status",
    "report-status-v2",
    "session-id",
    "side-band-64k",
];
const MAX_START: usize = 256 << 10;
const MAX_UPDATES: usize = 100;
const MAX_REF: usize = 255;
/// How many commits are searched for the one that a branch is at now.
const MAX_COMMITS: usize = 100_000;
const REPORT_BAND: u8 = 1;

#[derive(Clone, Default)]
pub struct Push {
    pub updates: Vec<PushedRef>,
    capabilities: Vec<String>,
}

fn is_absent(hash: &str) -> bool {
    hash.bytes().all(|digit| digit == b'0')
}

/// As `git-check-ref-format(1)` has it.
fn is_ref_name(name: &str) -> bool {
    let is_odd = |letter: char| letter.is_control() || " ~^:?*[\\".contains(letter);
    let is_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.len() <= MAX_REF
        && name.split('/').all(is_part)
        && !name.contains(is_odd)
        && !name.contains("..")
        && !name.contains("@{")
}

impl Push {
    /// `None` if more bytes are needed.
    pub fn parse(start: &[u8], repository: &str) -> Result<Option<Self>, String> {
        match packets::list(start) {
            List::Whole(lines) => {
                Self::of_lines(&lines, repository).map(Some).ok_or(UNREADABLE.into())
            }
            List::Unfinished if start.len() < MAX_START => Ok(None),
            _ => Err(UNREADABLE.into()),
        }
    }

    fn of_lines(lines: &[&[u8]], repository: &str) -> Option<Self> {
        let is_hash = |text: &str| name_from_hex(text.as_bytes()).is_some();
        let mut push = Self::default();
        for line in lines {
            let line = str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).ok()?;
            let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
            if capabilities.contains(char::is_control) {
                return None;
            }
            let names = capabilities.split_whitespace().filter_map(|word| word.split('=').next());
            push.capabilities.extend(names.map(Into::into));
            match command.split(' ').collect::<Vec<_>>()[..] {
                ["shallow", hash] if is_hash(hash) => {}
                [old, new, name] if is_hash(old) && is_hash(new) && is_ref_name(name) => {
                    let (name, old, new) = (name.into(), old.into(), new.into());
                    push.updates.push(PushedRef {
                        repository: repository.into(),
                        name,
                        old,
                        new,
                        accepted: None,
                    });
                }
                _ => return None,
            }
        }
        Some(push)
    }

    /// Why each update may not be made, if it may not.
    fn objections(&self, branches: &[String], objects: Option<&Path>) -> Vec<Option<String>> {
        let mut store = Store::default();
        if let Some(objects) = objects {
            store.add(objects.to_owned(), |_| true);
        }
        let odd = self.capabilities.iter().find(|it| !HARMLESS_CAPABILITIES.contains(&it.as_str()));
        let mut objection = |update: &PushedRef| match odd {
            Some(name) => Some(format!("a push may not use `{}`", clip(name, 50))),
            None if self.updates.len() > MAX_UPDATES => {
                Some(format!("a push may update {MAX_UPDATES} branches"))
            }
            None => objection(update, branches, &mut store),
        };
        self.updates.iter().map(&mut objection).collect()
    }

    /// The answer of a server that has turned every update down, which git shows beside each ref.
    fn report(&self, objections: &[Option<String>]) -> Vec<u8> {
        let mut report = packets::packet(b"unpack ok\n");
        for (update, objection) in self.updates.iter().zip(objections) {
            let why = objection.as_deref().unwrap_or("another ref of this push was refused");
            report.extend(packets::packet(
                format!("ng {} stockade: {why}\n", update.name).as_bytes(),
            ));
        }
        report.extend(FLUSH);
        if self.capabilities.iter().any(|name| name == "side-band-64k") {
            report = [&packets::in_band(REPORT_BAND, &report), FLUSH].concat();
        }
        report
    }

    /// Notes what the server said of each update. `answer` is all that it sent after the request.
    pub fn read_report(&mut self, answer: &[u8]) {
        let mut report = answer.to_vec();
        if self.capabilities.iter().any(|name| name == "side-band-64k") {
            let List::Whole(all) = packets::list(answer) else { return };
            report = all
                .iter()
                .filter_map(|data| data.strip_prefix(&[REPORT_BAND]))
                .flatten()
                .copied()
                .collect();
        }
        let List::Whole(lines) = packets::list(&report) else { return };
        for line in lines.into_iter().map(String::from_utf8_lossy) {
            let mut words = line.split([' ', '\n']);
            if let (Some(verdict @ ("ok" | "ng")), Some(name)) = (words.next(), words.next())
                && let Some(update) = self.updates.iter_mut().find(|update| update.name == name)
            {
                update.accepted = Some(verdict == "ok");
            }
        }
    }
}

fn objection(update: &PushedRef, branches: &[String], store: &mut Store) -> Option<String> {
    let Some(branch) = update.name.strip_prefix("refs/heads/") else {
        return Some("only branches can be pushed".into());
    };
    // As in a refspec, `*` goes across slashes.
    let matches = |pattern: &String| {
        let pattern = pattern.split('*').collect::<Vec<_>>().join("***");
        glob::matches(&pattern, branch.as_ref(), Some("{id}"))
    };
    if is_absent(&update.new) {
        Some("a branch is never deleted".into())
    } else if !branches.iter().any(matches) {
        Some(format!("the user can add --allow-push {}", shell_quote(branch)))
    } else if is_absent(&update.old) || descends(store, &update.new, &update.old) {
        None
    } else {
        Some("a forced push is never allowed, and the workspace's repository does not show this to be a fast-forward".into())
    }
}

/// The store checks each commit's hash, so an agent cannot forge a parent. The server checks that
/// the branch is at `ancestor`.
fn descends(store: &mut Store, commit: &str, ancestor: &str) -> bool {
    let mut pending = VecDeque::from([commit.to_owned()]);
    let mut known = HashSet::new();
    while let Some(hash) = pending.pop_front() {
        if hash == ancestor {
            return true;
        }
        let object = name_from_hex(hash.as_bytes()).and_then(|name| store.read(&name));
        let Some(object) = object.filter(|object| object.kind == "commit") else { continue };
        // Git takes for parents only the lines that come straight after the tree's.
        let lines = object.content.split(|&byte| byte == b'\n').skip(1);
        for parent in lines.map_while(|line| line.strip_prefix(b"parent ")) {
            let parent = String::from_utf8_lossy(parent).into_owned();
            if known.len() < MAX_COMMITS && known.insert(parent.clone()) {
                pending.push_back(parent);
            }
        }
    }
    false
}

impl Routes {
    /// If the push may not go on, records that and fails with the report for git.
    pub(super) async fn judge_push(&self, push: &Push, remote: &str) -> Result<(), Vec<u8>> {
        let (judged, branches, objects) =
            (push.clone(), self.permits.branches(), self.plan.objects.clone());
        let judge = move || judged.objections(&branches, objects.as_deref());
        let Ok(objections) = tokio::task::spawn_blocking(judge).await else {
            return Err(Vec::new());
        };
        if objections.iter().all(Option::is_none) {
            return Ok(());
        }
        for (update, why) in push.updates.iter().zip(&objections) {
            if let Some(why) = why {
                self.uses.refuse(&format!("push of {} to {remote}", update.name), why);
            }
        }
        Err(push.report(&objections))
    }
}
