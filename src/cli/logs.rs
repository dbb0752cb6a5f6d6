//! `logs`: a run's events, as they were recorded or as they happen.

mod page;
mod refusals;

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use jiff::Timestamp;
use notify::{Config, EventKindMask, INotifyWatcher, RecursiveMode, Watcher};

use super::args::Target;
use super::{args, output};
use crate::error::{Context, Result};
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::run::mend::mend;
use crate::run::recover;
use crate::service::history;
use crate::service::tail::Lines;
use crate::transcript::event::{Event, LoggedEvent};
use page::Page;
use refusals::Refusals;

/// A killed supervisor writes nothing to say so, and inotify may be unavailable.
const RECHECK: Duration = Duration::from_millis(250);
/// A CLI records a call a little after it starts it. A refusal waits this long to come after it.
const TRANSCRIPT_LAG: Duration = Duration::from_millis(500);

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
    /// Print all the text that each event holds
    #[arg(long)]
    full: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secrets: args::Secrets,
}

/// Sends on `changed` when a file in `dir` changes. `None` if inotify is unavailable.
fn watch(dir: &Path, changed: mpsc::SyncSender<()>) -> Option<INotifyWatcher> {
    let config = Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = INotifyWatcher::new(move |_| _ = changed.try_send(()), config).ok()?;
    watcher.watch(dir, RecursiveMode::NonRecursive).ok()?;
    Some(watcher)
}

impl Logs {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, state) = self.target.find(host)?;
        mend(&session, self.run).iter().for_each(|warning| output::warning(warning));
        let run = history::find_run(&session, &state, self.run)?;
        let (changed, changes) = mpsc::sync_channel(1);
        let _watcher = if self.follow { watch(&run.path, changed.clone()) } else { None };
        let page = Page {
            redactor: if self.secrets.unredacted {
                Redactor::none()
            } else {
                Redactor::of(&session)?
            },
            is_full: self.full,
            has_colour: output::has_colour(host),
        };
        let path = run.events();
        let mut events = Lines::open(&path)?;
        let mut refusals = if self.json { Refusals::default() } else { Refusals::of(&run)? };
        loop {
            let is_over = !self.follow || session.has_ended(&run);
            // Following a launch that failed, or a session that was removed, would never end.
            if !path.try_exists().store("open", &path)? {
                return Err(session.missing_from_run(&run, &path));
            }
            refusals.read()?;
            while !output::reader_has_gone()
                && let Some(line) = events.next_line()?
            {
                self.print(&line, &page, &mut refusals)?;
            }
            let due = if is_over { Timestamp::MAX } else { Timestamp::now() - TRANSCRIPT_LAG };
            refusals.until(due).iter().try_for_each(|refusal| page.print(refusal))?;
            if is_over || output::reader_has_gone() {
                return Ok(());
            } else if changes.recv_timeout(RECHECK).is_err() {
                recover::look(&session, &state)?;
            }
        }
    }

    fn print(&self, line: &[u8], page: &Page, refusals: &mut Refusals) -> Result<()> {
        let entry = match serde_json::from_slice::<LoggedEvent>(line) {
            Ok(entry) => entry,
            Err(error) => {
                output::warning(&page.redactor.text(&format!("an event cannot be read: {error}")));
                return Ok(());
            }
        };
        if self.json {
            let mut redacted = Vec::new();
            page.redactor.copy(line, &mut redacted).step("redact an event")?;
            return output::json_text(&String::from_utf8_lossy(&redacted));
        }
        let due = match entry.event {
            Event::Denial { .. } | Event::RunEnded { .. } => Timestamp::MAX,
            _ => entry.at.parse().unwrap_or(Timestamp::MIN),
        };
        refusals.until(due).iter().try_for_each(|refusal| page.print(refusal))?;
        match &entry.event {
            Event::Denial { denial } if refusals.was_shown(denial) => Ok(()),
            _ => page.print(&entry),
        }
    }
}
