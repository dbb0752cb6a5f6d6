//! A stand-in agent that does as the test says, so that a second writer can act in between.

use std::collections::HashMap;

use serde_json::Value;

use crate::support::peer::{Peer, provider};
use crate::support::{Fixture, Running, eventually};

/// A fixture whose stand-in `claude` runs each line of its standard input.
pub fn with_agent() -> (Fixture, Peer) {
    let upstream = provider();
    let mut f = Fixture::with_endpoint(&upstream.url);
    f.write(
        "home/.gitconfig",
        "[user]\nname = A\nemail = a@example.com\n[init]\ndefaultBranch = main\n",
    );
    f.set("GIT_OPTIONAL_LOCKS", "0");
    f.install_agent(
        r#"while read -r line; do { eval "$line"; } >/dev/null 2>&1 </dev/null; echo "$?"; done"#,
    );
    (f, upstream)
}

pub struct Agent<'a> {
    f: &'a Fixture,
    run: Running,
    pub session: String,
}

impl<'a> Agent<'a> {
    pub fn start(f: &'a Fixture, options: &[&str]) -> Self {
        let mut run = f.start(&[options, &["claude", "-p"]].concat());
        run.send("echo $STOCKADE_SESSION >~/session\n");
        assert_eq!(run.line(), "0");
        let latest = f.host("cat $(ls -t ../state/sessions/*/home/session | head -1)");
        Self { f, run, session: latest.trim().into() }
    }

    /// Returns the command's status at once, though it may have left a file open.
    pub fn try_to(&mut self, command: &str) -> String {
        // The supervisor has heard of all the rest once it has answered for the `chmod`.
        self.run.send(&format!("{command}; status=$?; chmod u+w .; (exit $status)\n"));
        self.run.line()
    }

    /// Waits until the supervisor has read what the command left.
    #[track_caller]
    pub fn does(&mut self, command: &str) -> &mut Self {
        assert_eq!(self.try_to(command), "0", "{command}");
        self.settle()
    }

    pub fn settle(&mut self) -> &mut Self {
        let log = format!("state/sessions/{}/runs/1/undo/edits.jsonl", self.session);
        eventually("every edit has ended", || {
            let text = self.f.read(&log);
            let lines = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let is_open = |line: Value| {
                (line["edit"]["path"].to_string(), line["edit"]["edit"]["is_open"] == true)
            };
            !lines.map(is_open).collect::<HashMap<_, _>>().into_values().any(|is_open| is_open)
        });
        self
    }

    /// Sends a model request, which ends a step.
    pub fn asks(&mut self) -> &mut Self {
        assert_eq!(self.try_to("ask $RANDOM$RANDOM"), "0");
        self
    }

    /// Returns the summary.
    pub fn end(mut self) -> String {
        self.run.close_stdin();
        self.run.finish().stderr
    }
}
