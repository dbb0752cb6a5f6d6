//! Notices a CLI that waits for standard input that never comes.
//! Bytes in a pipe cannot be seen without taking them, so in that one case they are passed along.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::harness::Harness;
use crate::harness::invocation::Mode;

pub struct Relay {
    source: File,
    agent_end: PipeReader,
    our_end: PipeWriter,
}

#[derive(Default)]
pub struct Progress {
    pub first_byte: OnceLock<()>,
    pub closed_at: OnceLock<Instant>,
}

/// Standard input, if it is a pipe or socket whose other end is still open.
struct OpenPipe {
    file: File,
    is_empty: bool,
}

fn open_pipe() -> Option<OpenPipe> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    let kind = stdin.metadata().ok()?.file_type();
    let mut fds = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
    poll(&mut fds, PollTimeout::ZERO).ok()?;
    let events = fds[0].revents()?;
    let open = (kind.is_fifo() || kind.is_socket()) && !events.contains(PollFlags::POLLHUP);
    open.then_some(OpenPipe { file: stdin, is_empty: events.is_empty() })
}

/// Whether standard input is an open pipe with nothing in it.
pub fn is_silent() -> bool {
    open_pipe().is_some_and(|pipe| pipe.is_empty)
}

impl Relay {
    pub fn if_needed(harness: Option<&Harness>, mode: Option<Mode>) -> io::Result<Option<Self>> {
        let reads = mode == Some(Mode::Headless)
            && harness.is_some_and(|harness| harness.syntax.reads_stdin);
        if !reads {
            return Ok(None);
        }
        let Some(OpenPipe { file: source, .. }) = open_pipe() else { return Ok(None) };
        let (agent_end, our_end) = io::pipe()?;
        Ok(Some(Self { source, agent_end, our_end }))
    }

    pub fn agent_end(&self) -> BorrowedFd<'_> {
        self.agent_end.as_fd()
    }

    pub fn start(self) -> Arc<Progress> {
        let Self { mut source, mut our_end, .. } = self;
        let progress = Arc::new(Progress::default());
        let shared = Arc::clone(&progress);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            loop {
                // The caller may have made the pipe non-blocking.
                let _ =
                    poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                match source.read(&mut buffer) {
                    Ok(read @ 1..) if our_end.write_all(&buffer[..read]).is_ok() => {
                        shared.first_byte.get_or_init(|| ());
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    _ => break shared.closed_at.set(Instant::now()),
                }
            }
        });
        progress
    }
}
