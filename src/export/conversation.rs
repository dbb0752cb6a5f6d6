//! Groups events into steps, one for each prompt or model response, and steps into threads:
//! the main conversation and each sub-agent's.

use std::collections::{HashMap, VecDeque};

use jiff::Timestamp;
use serde_json::{Map, Value};

use super::events::Item;
use crate::receipt::ModelSource;
use crate::receipt::usage::Tokens;
use crate::transcript::event::Event;

/// A sub-agent that is nested deeper is shown as one whose call is not known.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub struct Thread {
    pub steps: Vec<Step>,
    /// The call that started this sub-agent, if that is known.
    pub parent: Option<CallPosition>,
    /// The CLI did not record the call, and the sub-agent's prompt points to it.
    pub is_parent_inferred: bool,
    depth: usize,
}

/// Where a call is.
#[derive(Clone, Copy)]
pub struct CallPosition {
    pub thread: usize,
    pub step: usize,
    pub call: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Source {
    User,
    #[default]
    Agent,
    System,
}

#[derive(Default)]
pub struct Text {
    pub text: String,
    pub is_cut: bool,
}

#[derive(Default)]
pub struct Step {
    pub source: Source,
    pub at: Option<Timestamp>,
    /// The time of the event before it, which is about when the model was asked.
    pub asked_at: Option<Timestamp>,
    pub text: Text,
    pub response: Option<Response>,
    pub calls: Vec<Call>,
}

pub struct Response {
    /// Empty if the transcript has none.
    pub id: String,
    pub at: Option<Timestamp>,
    pub model: String,
    /// The model is the requested one, and another may have answered.
    pub is_requested: bool,
    pub tokens: Option<Tokens>,
}

#[derive(Default)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub at: Option<Timestamp>,
    pub input: Text,
    pub result: Option<Text>,
    pub ended_at: Option<Timestamp>,
    pub is_error: Option<bool>,
    /// The threads that it started.
    pub agents: Vec<usize>,
    /// Positions among the receipt's denials.
    pub refusals: Vec<usize>,
    delegated_to: Option<String>,
}

impl Call {
    /// Input that is not a JSON object, such as a patch or a script, goes under `input`.
    pub fn arguments(&self) -> Map<String, Value> {
        let input = &self.input.text;
        let wrapped = || (!input.is_empty()).then(|| ("input".into(), input.as_str().into()));
        serde_json::from_str(input).unwrap_or_else(|_| wrapped().into_iter().collect())
    }
}

pub fn time(text: &str) -> Option<Timestamp> {
    text.parse().ok().filter(|time| *time >= Timestamp::UNIX_EPOCH)
}

pub fn calls(threads: &[Thread]) -> impl Iterator<Item = (CallPosition, &Call)> {
    threads.iter().enumerate().flat_map(|(thread, Thread { steps, .. })| {
        steps.iter().enumerate().flat_map(move |(step, Step { calls, .. })| {
            calls
                .iter()
                .enumerate()
                .map(move |(call, it)| (CallPosition { thread, step, call }, it))
        })
    })
}

impl CallPosition {
    pub fn call_in(self, threads: &mut [Thread]) -> &mut Call {
        &mut threads[self.thread].steps[self.step].calls[self.call]
    }
}

/// The main conversation comes first, even if it is empty.
pub fn threads(items: Vec<Item>) -> Vec<Thread> {
    let mut lanes = HashMap::<(bool, String), Vec<Item>>::new();
    for item in items {
        let name = item.origin.thread.as_ref().unwrap_or(&item.origin.file);
        lanes.entry((item.origin.sub_agent, name.clone())).or_default().push(item);
    }
    let mut lanes: Vec<_> = lanes.into_iter().collect();
    for (_, items) in lanes.iter_mut().filter(|(_, items)| items[0].origin.thread.is_some()) {
        // A database is read table by table, and not in the order of the conversation.
        items.sort_by_cached_key(|item| time(&item.at));
    }
    lanes.sort_by_cached_key(|((sub_agent, name), items)| {
        (*sub_agent, time(&items[0].at), name.clone())
    });
    let (mut threads, mut names) = (vec![Thread::default()], vec![String::new()]);
    for ((sub_agent, name), items) in lanes {
        let mut builder = Builder::default();
        for item in items {
            builder.add(item);
        }
        if !sub_agent {
            threads[0].steps.extend(builder.steps);
        } else if !builder.steps.is_empty() {
            threads.push(Thread { steps: builder.steps, ..Thread::default() });
            names.push(name);
        }
    }
    link(&mut threads, &names);
    threads
}

/// Finds the call that started each sub-agent: by the id that the CLI recorded, which ends the
/// name of its file, or else as the only call that was given its prompt.
fn link(threads: &mut [Thread], names: &[String]) {
    if threads.len() == 1 {
        return;
    }
    let (mut recorded, mut by_prompt) = (Vec::new(), HashMap::<String, Vec<CallPosition>>::new());
    for (place, call) in calls(threads) {
        match (&call.delegated_to, call.arguments().remove("prompt")) {
            (Some(id), _) if !id.is_empty() => recorded.push((id.clone(), place)),
            (_, Some(Value::String(prompt))) => by_prompt.entry(prompt).or_default().push(place),
            _ => {}
        }
    }
    for (index, name) in names.iter().enumerate().skip(1) {
        let named = recorded.iter().find(|(id, _)| name.trim_end_matches(".jsonl").ends_with(id));
        let prompted = by_prompt.get(&threads[index].steps[0].text.text).filter(|it| it.len() == 1);
        let parent = named.map(|(_, place)| *place).or(prompted.map(|places| places[0]));
        let fits =
            |place: &CallPosition| place.thread < index && threads[place.thread].depth < MAX_DEPTH;
        if let Some(place) = parent.filter(fits) {
            place.call_in(threads).agents.push(index);
            threads[index].depth = threads[place.thread].depth + 1;
            (threads[index].parent, threads[index].is_parent_inferred) = (parent, named.is_none());
        }
    }
}

/// Some CLIs record a response's usage before its text and calls, and others after.
#[derive(Default)]
struct Builder {
    steps: Vec<Step>,
    last_at: Option<Timestamp>,
    /// The latest step may get more text, or more calls.
    takes_text: bool,
    takes_calls: bool,
    /// Its usage came first, so all that comes before the next response is its own.
    is_led: bool,
    /// The record that its usage came in.
    paid_in: Option<u64>,
    responses: HashMap<String, usize>,
    /// The calls that have no result yet.
    open: HashMap<String, VecDeque<(usize, usize)>>,
}

impl Builder {
    fn begin(&mut self, source: Source, at: Option<Timestamp>) {
        self.steps.push(Step { source, at, asked_at: self.last_at, ..Step::default() });
        let is_agent = source == Source::Agent;
        (self.takes_text, self.takes_calls, self.is_led, self.paid_in) =
            (is_agent, is_agent, false, None);
    }

    /// The position of the agent's latest step if it `fits`, or else of a new one.
    fn step(&mut self, fits: bool, at: Option<Timestamp>) -> usize {
        if !fits {
            self.begin(Source::Agent, at);
        }
        self.steps.len() - 1
    }

    fn say(&mut self, source: Source, at: Option<Timestamp>, text: Text) {
        self.begin(source, at);
        if let Some(step) = self.steps.last_mut() {
            step.text = text;
        }
    }

    fn add(&mut self, Item { at, event, origin }: Item) {
        let (at, text) = (time(&at), |text| Text { text, is_cut: origin.cut });
        match event {
            Event::Message { role, text: more } if role == "assistant" => {
                let step = self.step(self.takes_text, at);
                let Text { text, is_cut } = &mut self.steps[step].text;
                text.extend([if text.is_empty() { "" } else { "\n\n" }, &more]);
                *is_cut |= origin.cut;
            }
            Event::Message { role, text: said } => {
                self.say(
                    if role == "user" { Source::User } else { Source::System },
                    at,
                    text(said),
                );
            }
            Event::ModelResponse { id, model, source, usage } if usage.responses == 1 => {
                let unpaid = |step: &Step| step.source == Source::Agent && step.response.is_none();
                let follows = self.steps.last().is_some_and(unpaid);
                let step = self.step(follows, at);
                (self.is_led, self.paid_in) = (!follows, Some(origin.offset));
                (self.takes_text, self.takes_calls) = (!follows, !follows);
                self.responses.insert(id.clone(), step);
                // A CLI that records only totals gives a response no counts.
                let tokens = Some(usage.tokens).filter(|it| !it.is_zero());
                let is_requested = source == ModelSource::Requested;
                self.steps[step].response = Some(Response { id, at, model, is_requested, tokens });
            }
            // What raises no known response is a total, and belongs to no step.
            Event::ModelResponse { id, usage, .. } => {
                if !id.is_empty()
                    && usage.responses == 0
                    && let Some(&step) = self.responses.get(&id)
                    && let Some(response) = &mut self.steps[step].response
                {
                    response.tokens = Some(response.tokens.unwrap_or_default().plus(usage.tokens));
                }
                return;
            }
            Event::ToolCall { id, name, input } => {
                let step = self.step(self.takes_calls || self.paid_in == Some(origin.offset), at);
                let calls = &mut self.steps[step].calls;
                self.open.entry(id.clone()).or_default().push_back((step, calls.len()));
                calls.push(Call { id, name, at, input: text(input), ..Call::default() });
            }
            Event::ToolResult { id, is_error, text: result } => {
                match self.open.get_mut(&id).and_then(VecDeque::pop_front) {
                    Some((step, call)) => {
                        let call = &mut self.steps[step].calls[call];
                        (call.result, call.ended_at) = (Some(text(result)), at);
                        (call.is_error, call.delegated_to) = (is_error, origin.delegated_to);
                        (self.takes_text, self.paid_in) = (false, None);
                        self.takes_calls &= self.is_led;
                    }
                    // Its call was made in an earlier run.
                    None => self.say(Source::System, at, text(result)),
                }
            }
            _ => return,
        }
        self.last_at = at;
    }
}
