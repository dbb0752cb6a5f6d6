//! The user's answers to the CLI's own questions. Each holds for the session in which it was given,
//! and for the others once the user has accepted it outside any run.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Arrival;
use super::documents::{Documents, get, put};
use crate::contract::checked::Draft;
use crate::error::{Context, Result};
use crate::files::dir::remove_tree;
use crate::files::lines;
use crate::harness::glob::matches_name;
use crate::harness::remember::Question;
use crate::harness::settings;
use crate::plan::git::own::OwnRepository;
use crate::plan::trusted::{Answer, Item, Trusted};
use crate::session::{RunDir, Session, stored, waiting};

/// Of one session, and of one answer's text, which the user has to read.
const MAX_ANSWERS: usize = 200;
const MAX_TEXT: usize = 1000;
/// How many of one file's answers are looked at.
const MAX_LISTED: usize = 10_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Given {
    /// All that the HOME held when the run began.
    at_start: Vec<Answer>,
    /// Those of them that were put there for this run.
    added: Vec<Answer>,
}

/// The content of a session's `answers.json`.
#[derive(Default, Serialize, Deserialize)]
struct Own {
    answers: Vec<Answer>,
}

fn own_path(session: &Session) -> PathBuf {
    session.dir.join("answers.json")
}

fn own(session: &Session) -> Result<Vec<Answer>> {
    Ok(stored::read::<Own>(&own_path(session))?.unwrap_or_default().answers)
}

/// For a session whose next run may do more than those that could have made its answers up.
pub fn forget(session: &Session) -> Result<()> {
    remove_tree(&own_path(session)).store("remove", &own_path(session))
}

/// Finds one CLI's answers in files.
struct Finder<'a> {
    harness: &'a str,
    project: &'a Path,
}

impl Finder<'_> {
    fn answer(&self, question: &Question, at: &[String], in_list: bool, value: Value) -> Answer {
        let (harness, means) = (self.harness.to_owned(), question.means.clone());
        Answer { harness, means, file: question.file.clone(), at: at.into(), in_list, value }
    }

    fn in_settings(&self, question: &Question, document: &Value) -> Vec<Answer> {
        let project = self.project.to_string_lossy();
        let keys = question.at.iter().flat_map(|at| at.split('.'));
        let at: Vec<_> = keys.map(|key| key.replace("$project", &project)).collect();
        match (get(document, &at), &question.value) {
            (Some(found), Some(value)) if found == value => {
                vec![self.answer(question, &at, false, value.clone())]
            }
            (Some(Value::Array(list)), None) => {
                let is_short = |it: &&Value| it.as_str().is_some_and(|it| it.len() <= MAX_TEXT);
                let answer = |item: &Value| self.answer(question, &at, true, item.clone());
                list.iter().filter(is_short).take(MAX_LISTED).map(answer).collect()
            }
            _ => Vec::new(),
        }
    }

    fn in_home(&self, questions: &[Question], documents: &Documents) -> Vec<Answer> {
        let mut found = Vec::new();
        for question in questions {
            if let Some(form) = &question.line {
                let text = documents.text(&question.file).unwrap_or_default();
                let is_answer = |line: &&str| line.len() <= MAX_TEXT && matches_name(form, line);
                let lines = text.lines().filter(is_answer).take(MAX_LISTED);
                found.extend(lines.map(|line| self.answer(question, &[], false, line.into())));
            } else if let Some(document) = documents.settings(&question.file) {
                found.extend(self.in_settings(question, &document));
            }
        }
        found
    }

    /// Those that the CLI tried to add to a protected file of the repository.
    fn in_drafts(&self, questions: &[Question], run: &RunDir) -> io::Result<Vec<Answer>> {
        let mut found = Vec::new();
        let drafts = match File::open(run.drafts()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(found),
            drafts => drafts?,
        };
        lines::each(drafts, |_, line| {
            let draft = line.and_then(|line| serde_json::from_slice(line).ok());
            let Some(Draft { path, settings: drafted }) = draft else { return true };
            let (drafted, saved) = (drafted.into(), settings::read(&path, &path).into());
            for question in questions {
                if question.saved_in.as_ref().is_some_and(|it| self.project.join(it) == path) {
                    let known = self.in_settings(question, &saved);
                    add_new(self.in_settings(question, &drafted), &known, &mut found);
                }
            }
            true
        })?;
        Ok(found)
    }
}

fn add_new(found: Vec<Answer>, known: &[Answer], into: &mut Vec<Answer>) {
    for answer in found {
        if into.len() < MAX_ANSWERS && !known.contains(&answer) && !into.contains(&answer) {
            into.push(answer);
        }
    }
}

/// The user's own file has the last word. `false` is how a CLI writes that it has not asked yet.
fn is_answered_otherwise(answer: &Answer, documents: &Documents) -> bool {
    let document = documents.settings(&answer.file).filter(|_| !answer.in_list);
    document.is_some_and(|it| get(&it, &answer.at).is_some_and(|found| *found != false))
}

/// Puts an answer into its file, or takes it out.
fn set(answer: &Answer, is_there: bool, documents: &Documents) -> io::Result<()> {
    let Answer { file, at, in_list, value, .. } = answer;
    if at.is_empty() {
        let own = value.as_str().unwrap_or_default();
        return documents.edit_text(file, |text| {
            let lines = text.lines().filter(|line| *line != own).chain(is_there.then_some(own));
            lines.map(|line| format!("{line}\n")).collect()
        });
    }
    documents.edit_settings(file, |document| {
        if !in_list {
            return put(document, at, is_there.then(|| value.clone()));
        }
        let mut list = get(document, at).and_then(Value::as_array).cloned().unwrap_or_default();
        list.retain(|item| item != value);
        list.extend(is_there.then(|| value.clone()));
        put(document, at, if list.is_empty() { None } else { Some(list.into()) });
    })
}

pub fn deliver(arrival: &Arrival, documents: &Documents) -> Result<Given> {
    let Arrival { plan, harness, session, state_dir, .. } = arrival;
    let (questions, project) = (&harness.remember.answers, &plan.continuity.project);
    if questions.is_empty() {
        return Ok(Given::default());
    }
    let finder = Finder { harness: &harness.name, project };
    let mut wanted = own(session)?;
    for item in Trusted::read(state_dir, &plan.launch.workspace)?.accepted {
        let Item::CliAnswer(answer) = item else { continue };
        wanted.push(answer);
    }
    // A seed keeps only what the user's file has for the directories around the workspace.
    if !plan.launch.workspace.starts_with(project) {
        for question in questions.iter().filter(|question| question.value.is_some()) {
            let original = plan.carried.iter().find(|it| it.path == Path::new(&question.file));
            if let Some(document) = original.and_then(|file| file.parse()) {
                wanted.extend(finder.in_settings(question, &document));
            }
        }
    }
    // In a job's own repository, the CLI looks for the project's answers under another name.
    if let Some(own) = OwnRepository::of_workspace(&plan.launch.workspace) {
        for key in wanted.iter_mut().flat_map(|answer| &mut answer.at) {
            if Path::new(key) == project {
                *key = own.stand_in().to_string_lossy().into_owned();
            }
        }
    }
    let mut given = Given { at_start: finder.in_home(questions, documents), added: Vec::new() };
    for answer in wanted {
        if answer.harness == harness.name
            && !given.at_start.contains(&answer)
            && !is_answered_otherwise(&answer, documents)
        {
            set(&answer, true, documents).store("write", &plan.place.home.join(&answer.file))?;
            given.at_start.push(answer.clone());
            given.added.push(answer);
        }
    }
    Ok(given)
}

/// Returns how many of the run's answers wait for the user.
pub fn collect(
    given: &super::Given,
    session: &Session,
    run: &RunDir,
    state_dir: &Path,
    documents: &Documents,
) -> Result<usize> {
    if !given.plan.keeps_answers {
        return Ok(0);
    }
    let (questions, Given { at_start, added }) = (&given.remember.answers, &given.answers);
    let finder = Finder { harness: &given.harness, project: &given.plan.project };
    let mut new = Vec::new();
    add_new(finder.in_home(questions, documents), at_start, &mut new);
    add_new(finder.in_drafts(questions, run).store("read", &run.drafts())?, at_start, &mut new);
    // What the user revokes must not stay behind in the session's HOME.
    for answer in added {
        set(answer, false, documents).store("write", &session.home().join(&answer.file))?;
    }
    if new.is_empty() {
        return Ok(0);
    }
    let mut answers = new.clone();
    add_new(own(session)?, &[], &mut answers);
    stored::write_synced(&own_path(session), &Own { answers })?;
    waiting::add(state_dir, &given.workspace, new.into_iter().map(Item::CliAnswer).collect())
}
