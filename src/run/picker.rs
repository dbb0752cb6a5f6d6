//! Lends a run the transcripts of the workspace's other sessions, for the CLI's picker to list.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use super::loans::{LentFile, Loan};
use super::native::{held_stores, real_stores};
use crate::files::dir::Dir;
use crate::harness::Harness;
use crate::harness::glob::matches_name;
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::host::Host;
use crate::plan::narrowing::may_pick;
use crate::plan::options::Options;
use crate::session::Session;
use crate::session::copy::copy_data;
use crate::session::state::State;
use crate::transcript::scan::{StoreFile, Stores};

/// How many of the workspace's latest sessions are looked at.
const MAX_LOOKED_AT: usize = 200;

/// Each transcript is copied and read before the run starts.
struct Budget {
    sessions: usize,
    bytes: u64,
}

const UNASKED: Budget = Budget { sessions: 20, bytes: 32 << 20 };
/// For a run that opens at the picker.
const ASKED: Budget = Budget { sessions: 100, bytes: 512 << 20 };

#[derive(Default)]
pub struct Lent {
    pub loans: Vec<Loan>,
    /// The sessions that the transcripts came from.
    pub lenders: Vec<Session>,
    pub warnings: Vec<String>,
}

pub struct Borrower<'a> {
    pub harness: &'a Harness,
    pub options: &'a Options,
    pub session: &'a Session,
    /// Whether the command line asks for the picker.
    pub is_asked: bool,
}

/// A HOME with transcripts to lend. The real one has no `session`.
struct Lender<'a> {
    stores: Stores<'a>,
    session: Option<Session>,
}

/// One native session, with its sub-agents.
struct Offer {
    id: String,
    files: Vec<StoreFile>,
    modified: SystemTime,
    lender: usize,
}

impl<'a> Borrower<'a> {
    pub fn borrow(&self, host: &Host, home: &Dir) -> io::Result<Lent> {
        let state = State::new(&host.state_dir);
        let mut left = if self.is_asked { ASKED } else { UNASKED };
        let (mut lenders, with_other_rules) = self.lenders(&state, host, left.sessions);
        let mut offers = Vec::new();
        for (index, lender) in lenders.iter_mut().enumerate() {
            offers.extend(self.offers(lender, index, &state));
        }
        offers.sort_by_key(|offer| std::cmp::Reverse(offer.modified));

        let (mut lent, mut seen, mut too_many) = (Lent::default(), HashSet::new(), 0);
        for Offer { id, files, lender, .. } in offers {
            if !seen.insert(id.clone()) || files.iter().any(|file| home.contains(&file.path)) {
                continue;
            }
            let bytes = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.length));
            if left.sessions == 0 || bytes > left.bytes {
                too_many += 1;
                continue;
            }
            left = Budget { sessions: left.sessions - 1, bytes: left.bytes - bytes };
            let Lender { stores, session } = &lenders[lender];
            lent.loans.push(Loan { id, files: copy(&files, stores, home)? });
            lent.lenders.extend(session.clone());
        }
        if !lent.loans.is_empty() {
            for pattern in &self.harness.remember.picker_index {
                remove_matching(pattern, home)?;
            }
        }
        for (count, why) in [(with_other_rules, "had other rules"), (too_many, "do not fit")] {
            if self.is_asked && count > 0 {
                lent.warnings.push(format!(
                    "the picker leaves out sessions that {why} ({count}); `stockade list` and `stockade resume` reach them"
                ));
            }
        }
        Ok(lent)
    }

    /// Also counts the sessions that may not be picked.
    fn lenders(&self, state: &State, host: &Host, most: usize) -> (Vec<Lender<'a>>, usize) {
        let (mut lenders, mut with_other_rules) = (Vec::new(), 0);
        for session in state.history(&self.options.workspace).take(MAX_LOOKED_AT) {
            let Ok(record) = session.record() else { continue };
            // The CLIs' pickers leave headless sessions out.
            let is_listed = record.options.harness == self.options.harness
                && Invocation::new(self.harness, &record.options.command).mode() != Mode::Headless;
            if session.id == self.session.id || !is_listed {
                continue;
            }
            if !may_pick(&record.options, self.options) {
                with_other_rules += 1;
            } else if let Ok(stores) = held_stores(self.harness, &session) {
                lenders.push(Lender { stores, session: Some(session) });
            }
            // Some of them recorded nothing.
            if lenders.len() == 2 * most {
                break;
            }
        }
        // The bare CLI could read anything, so its transcripts come in only when they are asked for.
        let rules = self.options.rules();
        if self.is_asked && rules.carry_settings != Some(false) && rules.contract.hidden.is_empty()
        {
            lenders.push(Lender { stores: real_stores(self.harness, host), session: None });
        }
        (lenders, with_other_rules)
    }

    fn offers(&self, lender: &mut Lender, index: usize, state: &State) -> Vec<Offer> {
        let mut by_id: BTreeMap<String, Vec<StoreFile>> = BTreeMap::new();
        for mut file in lender.stores.files().into_iter().filter(|file| !file.is_in_database()) {
            if file.header.is_main {
                lender.stores.inspect(&mut file);
            }
            by_id.entry(file.header.session.clone()).or_default().push(file);
        }
        let offer = |(id, files): (String, Vec<StoreFile>)| {
            let main = files.iter().find(|file| file.header.is_main)?;
            let holder = state.holder_of(&id).map(|session| session.id);
            let is_theirs = match &lender.session {
                // Any other is a loan, or has been continued elsewhere since.
                Some(session) => holder.as_ref() == Some(&session.id),
                None => {
                    main.header.cwd.as_ref() == Some(&self.options.workspace)
                        && self.is_latest(&id, main, state)
                }
            };
            let modified = main.modified;
            is_theirs.then_some(Offer { id, files, modified, lender: index })
        };
        by_id.into_iter().filter_map(offer).collect()
    }

    /// Whether no run has gone on with this transcript of the bare CLI's.
    fn is_latest(&self, id: &str, file: &StoreFile, state: &State) -> bool {
        let Some(holder) = state.holder_of(id) else { return true };
        let copy = Dir::open(&holder.home()).and_then(|home| home.open_file(&file.path));
        let modified = copy.and_then(|copy| copy.metadata()?.modified());
        modified.map_or(true, |modified| modified < file.modified)
    }
}

fn copy(files: &[StoreFile], stores: &Stores, home: &Dir) -> io::Result<Vec<LentFile>> {
    let mut copies = Vec::new();
    for file in files {
        // Its session may be live, or may just have been removed.
        let Ok(from) = stores.open(file) else { continue };
        let into = home.create_file(&file.path, 0o600)?;
        copy_data(&from, &into)?;
        // The picker sorts by this time.
        into.set_modified(file.modified)?;
        copies.push(LentFile { path: file.path.clone(), length: into.metadata()?.len() });
    }
    Ok(copies)
}

fn remove_matching(pattern: &str, home: &Dir) -> io::Result<()> {
    let (dir, pattern) = pattern.rsplit_once('/').unwrap_or(("", pattern));
    let Ok(dir) = home.subdir(Path::new(dir)) else { return Ok(()) };
    dir.each_entry(|name, _| {
        if matches_name(pattern, &name.to_string_lossy()) { dir.remove(name) } else { Ok(()) }
    })
}
