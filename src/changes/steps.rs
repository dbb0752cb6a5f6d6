//! Groups a run's intervals into steps. A step is one round of tool calls, so a request that brought
//! none, such as a CLI's own call for a title, begins no step.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::ErrorKind;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::edit::Edit;
use super::record::Record;
use super::{log, relative, unobserved, version};
use crate::error::{Code, Context, Result};
use crate::receipt::{Change, ChangeKind, Denial, count_git_file};
use crate::session::RunDir;
use crate::transcript::event::{self, Event, LoggedEvent};

/// How many changes all the steps list together.
const MAX_LISTED: usize = 100_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Step {
    pub step: usize,
    /// How many prompts the run had been given by then.
    pub turn: usize,
    pub tool_calls: Vec<ToolCall>,
    pub changes: Vec<Change>,
    pub changes_omitted: u64,
    /// Those that were first refused in this step.
    pub denials: Vec<Denial>,
    /// An earlier step's call or background job was still at work, so a change may be its.
    pub overlaps: bool,
    #[serde(skip)]
    first_interval: u32,
}

#[derive(Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub input: String,
    #[serde(skip)]
    turn: usize,
    /// The intervals from the call to its result.
    #[serde(skip)]
    lasted: Range<u32>,
    /// It only waits for a sub-agent, whose calls are steps themselves.
    #[serde(skip)]
    delegates: bool,
}

pub(super) struct Steps {
    pub record: Record,
    /// There is at least one.
    pub list: Vec<Step>,
    /// False if no model request was seen, so that the whole run is one step.
    pub are_told_apart: bool,
}

/// When each interval but the first began.
struct Clock(Vec<Timestamp>);

impl Clock {
    fn interval_at(&self, time: &str) -> u32 {
        let time = time.parse().unwrap_or(Timestamp::MAX);
        self.0.partition_point(|&began| began <= time) as u32
    }
}

impl Steps {
    pub fn of(run: &RunDir) -> Result<Self> {
        Self::of_record(Record::of(run)?.ok_or_else(|| unobserved(run))?)
    }

    pub fn of_record(record: Record) -> Result<Self> {
        let run = &record.run;
        let requests = log::requests(&run.path).store("read", &run.path)?;
        let clock = Clock(requests.iter().map(|at| at.parse().unwrap_or_default()).collect());
        let edits = record.changes.iter().flat_map(|change| change.edits().into_owned());
        let changed: HashSet<_> = edits.filter(|it| !it.is_void()).map(|it| it.interval).collect();
        let list = group(tool_calls(run, &clock)?, &changed, clock.0.len() as u32);
        let mut steps = Self { record, list, are_told_apart: !requests.is_empty() };
        steps.add_changes();
        for denial in std::mem::take(&mut steps.record.denials) {
            let at = steps.place_of(clock.interval_at(denial.first_at.as_deref().unwrap_or("")));
            steps.list[at].denials.push(denial);
        }
        Ok(steps)
    }

    fn place_of(&self, interval: u32) -> usize {
        self.list.partition_point(|step| step.first_interval <= interval) - 1
    }

    pub fn intervals_of(&self, step: usize) -> Result<Range<u32>> {
        let Some(found) = step.checked_sub(1).and_then(|at| self.list.get(at)) else {
            let what = format!("run {} has no step {step}", self.record.run.number);
            let remedy =
                format!("Its last is step {}; `stockade steps` lists them.", self.list.len());
            return Err(Code::InvalidArguments.error(what, remedy));
        };
        Ok(found.first_interval..self.list.get(step).map_or(u32::MAX, |next| next.first_interval))
    }

    /// The first step of the last turn that has any.
    pub fn start_of_last_turn(&self) -> usize {
        let last = self.list.last().map_or(0, |step| step.turn);
        self.list.iter().rposition(|step| step.turn != last).map_or(1, |before| before + 2)
    }

    fn add_changes(&mut self) {
        let mut changes: Vec<_> = self.record.changes.iter().collect();
        // Git's own files come last, as in a receipt.
        changes.sort_by_key(|change| change.in_git_dir().is_some());
        let mut room = MAX_LISTED;
        for change in changes {
            let mut edits = change.edits().into_owned();
            edits.retain(|edit| !edit.is_void());
            let places: Vec<_> = edits.iter().map(|edit| self.place_of(edit.interval)).collect();
            let mut rest = edits.as_slice();
            for in_step in places.chunk_by(|one, other| one == other) {
                let (at, edits) = (in_step[0], rest.split_off(..in_step.len()).unwrap_or_default());
                for edit in edits {
                    let last = self.place_of(edit.last_interval);
                    let began =
                        self.place_of(edit.interval.saturating_sub(edit.is_carried_over.into()));
                    self.list[began + 1..=last].iter_mut().for_each(|step| step.overlaps = true);
                }
                let Some(kind) = kind_of(edits) else { continue };
                if let Some(left) = room.checked_sub(1) {
                    room = left;
                    let path = relative(&change.path, &self.record.workspace);
                    let (listed, file) = (&mut self.list[at].changes, Change::of_file(path, kind));
                    match &change.traits.git_dir {
                        Some(dir) => {
                            count_git_file(listed, relative(dir, &self.record.workspace), file);
                        }
                        None => listed.push(file),
                    }
                } else {
                    self.list[at].changes_omitted += 1;
                }
            }
        }
    }
}

/// A directory counts as nothing, as in a receipt.
fn kind_of(edits: &[Edit]) -> Option<ChangeKind> {
    let sides = [&edits.first()?.before, &edits.last()?.after];
    match sides.map(|side| side.as_ref().filter(|it| !it.is(libc::S_IFDIR))) {
        [None, Some(_)] => Some(ChangeKind::Created),
        [Some(_), None] => Some(ChangeKind::Deleted),
        [before, after] => (!version::same(before, after)).then_some(ChangeKind::Modified),
    }
}

/// By the interval in which they were made.
fn tool_calls(run: &RunDir, clock: &Clock) -> Result<BTreeMap<u32, Vec<ToolCall>>> {
    let (mut calls, mut unanswered) = (Vec::new(), HashMap::new());
    let (mut turn, mut is_answered) = (1, false);
    let read = event::each(&run.events(), |logged: Option<LoggedEvent>| {
        let Some(LoggedEvent { at, event, origin: Some(origin) }) = logged else { return };
        match event {
            Event::Message { role, .. } if role == "user" && !origin.sub_agent => {
                turn += usize::from(std::mem::take(&mut is_answered));
            }
            Event::Message { role, .. } => is_answered |= role == "assistant" && !origin.sub_agent,
            Event::ToolCall { id, name, input } => {
                is_answered |= !origin.sub_agent;
                unanswered.insert(id.clone(), calls.len());
                let began = clock.interval_at(&at);
                calls.push(ToolCall {
                    id,
                    name,
                    input,
                    turn,
                    lasted: began..began + 1,
                    delegates: false,
                });
            }
            Event::ToolResult { id, .. } => {
                if let Some(call) = unanswered.remove(&id).and_then(|place| calls.get_mut(place)) {
                    call.lasted.end = clock.interval_at(&at) + 1;
                    call.delegates = origin.delegated_to.is_some();
                }
            }
            _ => {}
        }
    });
    read.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
        .store("read", &run.events())?;
    // A call of a live run may be going on still.
    if !run.receipt().exists() {
        for place in unanswered.into_values() {
            calls[place].lasted.end = u32::MAX;
        }
    }
    let mut by_interval = BTreeMap::<_, Vec<_>>::new();
    for call in calls {
        by_interval.entry(call.lasted.start).or_default().push(call);
    }
    Ok(by_interval)
}

/// An interval begins a step if it has a call, or a change that no earlier call can have made.
fn group(mut calls: BTreeMap<u32, Vec<ToolCall>>, changed: &HashSet<u32>, last: u32) -> Vec<Step> {
    let first_call = calls.keys().next().copied().unwrap_or(0);
    let (mut steps, mut busy_until) = (Vec::<Step>::new(), 0);
    for interval in first_call..=last {
        let (tool_calls, is_busy) =
            (calls.remove(&interval).unwrap_or_default(), interval < busy_until);
        if tool_calls.is_empty() && (is_busy || !changed.contains(&interval)) {
            continue;
        }
        let working = tool_calls.iter().filter(|call| !call.delegates);
        busy_until = working.map(|call| call.lasted.end).fold(busy_until, u32::max);
        let turns = tool_calls.iter().map(|call| call.turn).chain(steps.last().map(|it| it.turn));
        steps.push(Step {
            step: steps.len() + 1,
            turn: turns.max().unwrap_or(1),
            overlaps: is_busy,
            first_interval: if steps.is_empty() { 0 } else { interval },
            tool_calls,
            ..Step::default()
        });
    }
    if steps.is_empty() {
        steps.push(Step { step: 1, turn: 1, ..Step::default() });
    }
    steps
}
