//! Passes standard output on for a CLI that copies its transcript there, as an SDK's session store
//! asks of it. The SDK drops a copy whose path is not in the store that it knows, so each path in
//! the private HOME becomes the one that the bare CLI would have given. No other byte changes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Job;
use crate::harness::invocation::Invocation;
use crate::plan::carry;
use crate::plan::host::Host;

/// A longer line is passed on in parts.
const PART_BYTES: u64 = 64 << 10;

pub struct Relay {
    agent_end: PipeWriter,
    our_end: PipeReader,
    caller: File,
    /// The start of a line as the CLI writes it, and as the caller gets it.
    starts: Vec<(String, String)>,
}

/// Dropping it waits until the caller has taken all of the output, or has closed its end.
pub struct Draining(Option<JoinHandle<io::Result<()>>>);

impl Drop for Draining {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

impl Relay {
    pub fn if_needed(job: &Job, host: &Host) -> io::Result<Option<Self>> {
        let Some(harness) = job.harness() else { return Ok(None) };
        let mirror = &harness.mirror;
        if Invocation::new(harness, &job.options.command).args.find(&mirror.flags).is_none() {
            return Ok(None);
        }
        let caller = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let kind = caller.metadata()?.file_type();
        if !kind.is_fifo() && !kind.is_socket() {
            return Ok(None);
        }
        // The SDK compares paths as they are spelt, so a link in HOME's must stay unresolved.
        let as_named = Host { home: host.dir("HOME").unwrap_or(host.home.clone()), ..host.clone() };
        let start = |dir: &Path| {
            let quoted = serde_json::Value::from(dir.to_string_lossy()).to_string();
            format!("{}{}/", mirror.line_start, &quoted[1..quoted.len() - 1])
        };
        let both = |root: &Path| {
            (
                start(&job.plan.place.home.join(root)),
                start(&carry::original(harness, &as_named, root)),
            )
        };
        let starts = harness.roots().into_iter().map(both).collect();
        let (our_end, agent_end) = io::pipe()?;
        Ok(Some(Self { agent_end, our_end, caller, starts }))
    }

    pub fn agent_end(&self) -> BorrowedFd<'_> {
        self.agent_end.as_fd()
    }

    pub fn start(self) -> Draining {
        let Self { our_end, caller, starts, .. } = self;
        Draining(Some(std::thread::spawn(move || pass_on(our_end, &caller, &starts))))
    }
}

fn pass_on(from: PipeReader, to: &File, starts: &[(String, String)]) -> io::Result<()> {
    let (mut from, mut part, mut is_line_start) = (BufReader::new(from), Vec::new(), true);
    while from.by_ref().take(PART_BYTES).read_until(b'\n', &mut part)? > 0 {
        let found =
            starts.iter().find(|(old, _)| is_line_start && part.starts_with(old.as_bytes()));
        if let Some((old, new)) = found {
            part.splice(..old.len(), new.bytes());
        }
        write_all(to, &part)?;
        is_line_start = part.ends_with(b"\n");
        part.clear();
    }
    Ok(())
}

/// The caller may have made the pipe non-blocking.
fn write_all(mut to: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(to.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
