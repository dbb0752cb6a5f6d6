//! Undo and redo write with the user's rights. So they must not bring a run's work to a path that
//! has become protected since the run, or that they would themselves make git run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use stockade_keeper::rules::covers_in_any_case;

use super::authors::Author;
use super::history::Move;
use crate::changes::revert::Texts;
use crate::changes::version::{Found, Version, is_dir};
use crate::contract::checked::{Roles, View};
use crate::contract::path::resolve;
use crate::contract::{Access, Contract, Grant, Source};
use crate::files::dir::Dir;
use crate::plan::host::Host;
use crate::plan::{git, since};
use crate::session::RunDir;
use crate::session::state::State;

pub struct Surroundings<'a> {
    pub host: &'a Host,
    /// Gives the contract that the session's next run would get, if that can be planned.
    pub plan: Box<dyn Fn() -> Option<Contract> + 'a>,
}

/// A move that must not be made.
pub struct Barred {
    pub path: PathBuf,
    /// Where the run's work would be. It is another path if the move makes git run that file.
    pub protected: PathBuf,
}

/// A checkout as it will be once the moves are made.
struct Checkout {
    dir: PathBuf,
    /// What git will run or include from its files.
    named: Vec<PathBuf>,
    /// The move that brings its `.git` or its config, if there is one.
    brought_by: Option<PathBuf>,
}

struct Guard<'a> {
    host: &'a Host,
    workspace: &'a Path,
    moves: BTreeMap<&'a Path, &'a Move>,
    texts: Texts<'a>,
    /// `None` if the run's record is damaged, so that anything may be its work.
    author: Option<Author>,
    now: Contract,
    /// The names that are checked in every run. It stands in for a contract that is lost.
    by_name: Contract,
    view: View<'a>,
}

impl Surroundings<'_> {
    pub fn barred<'m>(
        &self,
        moves: impl Iterator<Item = &'m Move>,
        run: &RunDir,
        workspace: &Path,
    ) -> Vec<Barred> {
        let moves = moves.filter(|it| !it.is_idle && !it.is_left);
        let moves: BTreeMap<_, _> = moves.map(|it| (it.path.as_path(), it)).collect();
        if moves.is_empty() {
            return Vec::new();
        }
        let author = Author::of(run);
        let grants = vec![Grant::new(workspace, Access::Write, Source::Default)];
        let mut by_name = Contract { grants, ..Contract::default() };
        let then = author.as_ref().and_then(|it| it.contract.as_ref()).unwrap_or(&by_name);
        let now = since::protections_now(then, (self.plan)(), workspace, self.host);
        by_name.checks.settings.clone_from(&now.checks.settings);
        let (texts, view) = (Texts::new(&run.path), View::default());
        Guard { host: self.host, workspace, moves, texts, author, now, by_name, view }.barred()
    }
}

impl Guard<'_> {
    fn barred(&self) -> Vec<Barred> {
        let above = self.moves.keys().flat_map(|path| path.ancestors().skip(1));
        let above: BTreeSet<_> = above.collect();
        let checkouts: Vec<_> = above.into_iter().filter_map(|dir| self.checkout(dir)).collect();
        let (mut barred, mut doubtful) = (Vec::new(), Vec::new());
        for (&path, planned) in &self.moves {
            let target = planned.target.as_ref();
            if is_dir(target.or(planned.now.as_ref())) {
                continue;
            }
            let (rule, is_checked) = (self.now.protection_of(path), self.is_checked(planned));
            let naming =
                checkouts.iter().rfind(|it| it.names(path) && !self.now.checks.lifts(path));
            if rule.is_none() && (!is_checked && naming.is_none() || self.passed(planned, naming)) {
                continue;
            }
            if self.author.as_ref().is_none_or(|it| it.has_work_in(planned)) {
                barred.push(Barred { path: path.into(), protected: path.into() });
            } else if let Some(target) = target
                && rule.map_or(is_checked, |rule| !rule.source.is_explicit())
            {
                // What this run found there may be the work of one before it.
                doubtful.push(Doubt {
                    cause: path.into(),
                    path: path.into(),
                    version: target.clone(),
                });
            }
        }
        doubtful.extend(checkouts.iter().flat_map(|checkout| self.newly_named(checkout)));
        barred.extend(self.of_any_run(doubtful));
        barred
    }

    fn is_checked(&self, planned: &Move) -> bool {
        let roles = Roles { contract: &self.now, workspace: self.workspace };
        if planned.target.as_ref().is_some_and(|it| it.is(libc::S_IFLNK)) {
            roles.of_link(&planned.path, &self.view).is_some()
        } else {
            roles.of(&planned.path, &self.view).is_some()
        }
    }

    /// Whether the run was held to the same checks at this path as one would be now.
    fn passed(&self, planned: &Move, naming: Option<&Checkout>) -> bool {
        let Some(author) = &self.author else { return false };
        if author.was_checked(&planned.path, planned.target.as_ref(), &self.by_name, &self.view) {
            return true;
        }
        // A checkout that comes back whole was checked as one, if the rule was in force. The run's
        // plan has each such rule for the workspace.
        let Some(Checkout { dir, .. }) = naming.filter(|_| !planned.is_conflict) else {
            return false;
        };
        let comes_back = self.moves.get(&*dir.join(".git")).is_some_and(|it| it.now.is_none());
        let is_known =
            |inner| author.had_listed(&self.workspace.join(inner), &self.by_name, &self.view);
        comes_back && planned.path.strip_prefix(dir).is_ok_and(is_known)
    }

    /// What a move will put at `path`. `None` if there is no such move.
    fn coming_text(&self, path: &Path) -> Option<String> {
        let planned = self.moves.get(path)?;
        let places = planned.copy_of.iter().chain(&planned.twin).chain([&planned.path]);
        let places = places.map(PathBuf::as_path);
        let bytes = planned.target.as_ref().and_then(|it| self.texts.bytes(it, places));
        Some(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
    }

    fn checkout(&self, dir: &Path) -> Option<Checkout> {
        let dot_git = dir.join(".git");
        let planned = self.moves.get(&*dot_git);
        let repository = match planned {
            None => git::repository_of(dir)?,
            Some(planned) if is_dir(Some(planned.target.as_ref()?)) => dot_git.clone(),
            Some(_) => {
                let pointer = self.coming_text(&dot_git)?;
                let own = resolve(&dir.join(pointer.strip_prefix("gitdir:")?.trim())).ok()?.real;
                let worktrees = own.parent().filter(|it| it.ends_with("worktrees"));
                worktrees.and_then(Path::parent).unwrap_or(&own).to_owned()
            }
        };
        let config = repository.join("config");
        let coming = self.coming_text(&config);
        let named = git::named_with(dir, &repository, coming.as_deref(), &self.now, self.host);
        let brought_by = planned.map(|_| dot_git).or(coming.map(|_| config));
        Some(Checkout { dir: dir.to_owned(), named, brought_by })
    }

    /// The files that have changed since the run began and stay, and that git will run only once
    /// the checkout is back.
    fn newly_named(&self, checkout: &Checkout) -> Vec<Doubt> {
        let (Some(cause), Some(author)) = (&checkout.brought_by, &self.author) else {
            return Vec::new();
        };
        let known = git::repository_of(&checkout.dir)
            .map(|repository| git::named_by(&checkout.dir, &repository, &self.now, self.host))
            .unwrap_or_default();
        let mut paths = Vec::new();
        for named in checkout.named.iter().filter(|it| !known.contains(it)) {
            match Dir::open_exactly(named) {
                Ok(dir) => dir.walk(Path::new(""), &mut |inner, _| paths.push(named.join(inner))),
                Err(_) => paths.push(named.clone()),
            }
        }
        paths.retain(|path| !self.moves.contains_key(&**path) && !self.now.checks.lifts(path));
        let doubt = |path: PathBuf| {
            let found =
                Found::at(&path).ok()?.filter(|it| it.has_changed_since(author.started()))?;
            Some(Doubt { cause: cause.clone(), path, version: found.version_beside(&[]) })
        };
        paths.into_iter().filter_map(doubt).collect()
    }

    /// The first run that met a version tells whose it is. This reads every session, so it comes last.
    fn of_any_run(&self, doubtful: Vec<Doubt>) -> Vec<Barred> {
        if doubtful.is_empty() {
            return Vec::new();
        }
        let paths: Vec<_> = doubtful.iter().map(|it| it.path.as_path()).collect();
        let authors = Author::all_of(&paths, &State::new(&self.host.state_dir));
        let is_unchecked = |Doubt { path, version, .. }: &Doubt| {
            let first = authors.iter().find_map(|it| Some((it, it.has_made(path, version)?)));
            first.is_some_and(|(author, has_made)| {
                has_made && !author.was_checked(path, Some(version), &self.by_name, &self.view)
            })
        };
        let barred = |it: Doubt| Barred { path: it.cause, protected: it.path };
        doubtful.into_iter().filter(is_unchecked).map(barred).collect()
    }
}

/// A version that would be at a protected path because of the move at `cause`.
struct Doubt {
    cause: PathBuf,
    path: PathBuf,
    version: Version,
}

impl Checkout {
    fn names(&self, path: &Path) -> bool {
        self.named.iter().any(|named| covers_in_any_case(named, path))
    }
}
