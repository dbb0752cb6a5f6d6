//! A transcript's figures are the same whether it is logged or not, read in pieces or whole, and
//! drafted or read in turn. Its events add up to them, and a torn line is always reported.
//! Input: `FORMAT PATH`, then sessions with a form feed between them.

use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};

use crate::receipt::usage::{Counts, SideCalls};
use crate::receipt::{ModelSource, Status};
use crate::transcript::dedup::Dedup;
use crate::transcript::event::Event;
use crate::transcript::formats::{self, Format};
use crate::transcript::stream::Stream;
use crate::transcript::summary::Summary;

pub fn check(data: &[u8]) {
    let Some((heading, sessions)) = super::heading(data) else { return };
    let Some((id, path)) = heading.split_once(' ') else { return };
    let path = Path::new(path);
    let Some(format) = formats::by_id(id).filter(|it| (it.reader)(path).is_some()) else { return };
    let [mut plain, mut logged, mut drafted] =
        [(); 3].map(|()| Dedup::new(ModelSource::SessionRecord));
    for session in sessions.split(|&byte| byte == b'\x0c').take(4) {
        let mut header = (format.header)(path);
        session.split(|&byte| byte == b'\n').take(3).all(|line| (format.refine)(&mut header, line));
        let expected = read(format, path, session, &mut plain);

        logged.uncut = Some(Vec::new());
        let (start, end) = session.split_at(session.len() / 2);
        assert_eq!(all(&expected), all(&read(format, path, start.chain(end), &mut logged)));
        check_events(&expected, logged.uncut.take().unwrap_or_default());

        let mut draft = drafted.drafts()();
        let mut found = read(format, path, session, &mut draft);
        if !drafted.adopt(draft) {
            found = read(format, path, session, &mut drafted);
        }
        assert_eq!(all(&expected), all(&found));
    }
    let torn = read(format, path, sessions.chain(&b"\n{\"type\":"[..]), &mut Dedup::default());
    assert!(torn.figures.evidence.is_some_and(|evidence| evidence.status != Status::Complete));
}

fn read(format: &Format, path: &Path, input: impl Read, dedup: &mut Dedup) -> Summary {
    let mut stream = Stream::open(format, path, path).expect("a transcript");
    stream.read(dedup, input, 0).expect("input in memory");
    stream.end_reading(dedup, 0);
    std::mem::take(&mut dedup.summary).build()
}

fn all(summary: &Summary) -> Value {
    let ending = summary.turn.as_ref().map(|turn| &turn.ending);
    json!([summary.figures, summary.sessions, summary.cli_version, ending])
}

fn check_events(summary: &Summary, events: Vec<Event>) {
    let (mut counts, mut calls) = (Counts::default(), 0);
    for event in events {
        match event {
            Event::ModelResponse { usage, .. } => counts.add(usage),
            Event::ToolCall { .. } => calls += 1,
            _ => {}
        }
    }
    assert!(summary.figures.tool_calls.is_none_or(|stated| stated == calls));
    // The calls that a CLI records only in its totals have no events.
    let usage = summary.figures.usage.filter(|usage| usage.side_calls == SideCalls::None);
    assert!(usage.and_then(|usage| usage.counts()).is_none_or(|stated| stated == counts));
}
