//! Runs one of the user's own programs outside the sandbox, within limits of time and output.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Between two looks at a program that has closed its output and not ended yet.
const EXIT_POLL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Dialogue<'a> {
    /// It must fit in a pipe.
    pub input: &'a str,
    /// The input stays open until the program has printed a line that holds this text.
    pub until: Option<&'a str>,
    pub max_output: usize,
}

pub struct Output {
    pub status: ExitStatus,
    pub text: String,
}

impl Dialogue<'_> {
    /// The line that the dialogue waits for, if `output` has all of it.
    pub fn answer<'o>(&self, output: &'o str) -> Option<&'o str> {
        let mut lines = output.split_inclusive('\n');
        lines.rfind(|line| line.ends_with('\n') && line.contains(self.until.unwrap_or_default()))
    }

    /// Fails with the reason, which never quotes the output.
    pub fn run(&self, mut command: Command) -> Result<Output, String> {
        stockade_keeper::sys::signals::unblock_for(&mut command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().map_err(|error| error.to_string())?;
        if let Some(stdin) = &mut child.stdin {
            // A program that has ended already says why by its status.
            let _ = stdin.write_all(self.input.as_bytes());
        }
        let (deadline, mut output) = (Instant::now() + TIMEOUT, Vec::new());
        loop {
            let text = String::from_utf8_lossy(&output).into_owned();
            if self.until.is_none() || self.answer(&text).is_some() || child.stdout.is_none() {
                child.stdin = None;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || output.len() > self.max_output {
                end(child);
                let limit = self.max_output >> 10;
                return Err(format!("it took over a minute, or printed over {limit} KiB"));
            }
            if child.stdout.is_some() {
                read_some(&mut child, left, &mut output);
            } else if let Some(status) = child.try_wait().map_err(|error| error.to_string())? {
                return Ok(Output { status, text });
            } else {
                std::thread::sleep(EXIT_POLL);
            }
        }
    }
}

/// Takes the pipe from `child` once it has ended.
fn read_some(child: &mut Child, timeout: Duration, output: &mut Vec<u8>) {
    let Some(pipe) = &mut child.stdout else { return };
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO);
    if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1) {
        let mut buffer = [0; 4096];
        match pipe.read(&mut buffer) {
            Ok(read @ 1..) => output.extend(&buffer[..read]),
            _ => child.stdout = None,
        }
    }
}

/// Its group goes too, if it leads one.
fn end(mut child: Child) {
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    let _ = child.kill().and_then(|()| child.wait());
}
