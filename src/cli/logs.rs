//! `logs`: a run's events, as they were recorded or as they happen.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::mpsc;
use std::time::Duration;

use notify::{Config, EventKindMask, INotifyWatcher, RecursiveMode, Watcher};

use super::{Target, output, summary};
use crate::error::{Context, Result};
use crate::evidence::event::{Entry, Event};
use crate::plan::host::Host;
use crate::service::history;
use crate::supervisor::recover;
use crate::text;

/// A killed supervisor writes nothing to say so, and inotify may be unavailable.
const RECHECK: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    target: Target,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Which run [default: the latest]
    #[arg(long, value_name = "N")]
    run: Option<u32>,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, state) = self.target.find(host)?;
        let run = history::choose_run(&session, &state, self.run)?;
        let (changed, changes) = mpsc::sync_channel(1);
        let _watcher = self.follow.then(|| {
            let (changed, config) =
                (changed.clone(), Config::default().with_event_kinds(EventKindMask::CORE));
            let mut watcher =
                INotifyWatcher::new(move |_| changed.try_send(()).unwrap_or(()), config).ok()?;
            watcher.watch(&run.path, RecursiveMode::NonRecursive).ok().map(|()| watcher)
        });
        let path = run.events();
        let mut log = BufReader::new(File::open(&path).store("open", &path)?);
        let mut line = Vec::new();
        loop {
            let over = !self.follow || run.receipt().exists();
            // A line that is still being written stays in `line` for the next round.
            while log.read_until(b'\n', &mut line).store("read", &path)? > 0
                && line.ends_with(b"\n")
            {
                self.print(&std::mem::take(&mut line))?;
            }
            if over {
                return Ok(());
            } else if changes.recv_timeout(RECHECK).is_err() {
                recover::look(&session, &state)?;
            }
        }
    }

    fn print(&self, line: &[u8]) -> Result<()> {
        match serde_json::from_slice::<Entry>(line) {
            Ok(_) if self.json => output::json_text(&String::from_utf8_lossy(line)),
            Ok(entry) => output::lines([describe(&entry)]),
            Err(error) => {
                output::warning(&format!("an event cannot be read: {error}"));
                Ok(())
            }
        }
    }
}

fn describe(entry: &Entry) -> String {
    let (label, detail) = match &entry.event {
        Event::RunStarted { session, run } => ("started", format!("{session}, run {run}")),
        Event::Message { role, text } => (role.as_str(), text.clone()),
        Event::ModelResponse { model, usage, .. } => {
            ("response", format!("{model}, {} tokens", usage.tokens.total()))
        }
        Event::ToolCall { name, input, .. } => ("tool call", format!("{name} {input}")),
        Event::ToolResult { is_error: Some(true), text, .. } => ("tool error", text.clone()),
        Event::ToolResult { text, .. } => ("tool result", text.clone()),
        Event::Ending { ending } => ("turn ended", summary::ending(ending)),
        Event::Problem { problem } => ("problem", summary::problem(problem)),
        Event::Denial { denial } => ("refused", summary::denial(denial)),
        Event::RunEnded { ending } => ("ended", summary::ending(ending)),
    };
    let nested = if entry.origin.as_ref().is_some_and(|origin| origin.sub_agent) {
        "[sub-agent] "
    } else {
        ""
    };
    format!(
        "{}  {label:<11}  {nested}{}",
        entry.at.get(11..19).unwrap_or_default(),
        text::clip(&detail, 300)
    )
}
