//! A terminal of the test's own, with a program on it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};

use super::{Fixture, OutputOf, tools};

pub struct Pty {
    master: File,
    pub slave: File,
    child: Child,
    /// What was printed and not yet expected, without escape sequences and white space.
    unread: String,
    raw: Vec<u8>,
}

impl Pty {
    pub fn open() -> (File, File) {
        let pair =
            openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        for fd in [&pair.master, &pair.slave] {
            fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        (pair.master.into(), pair.slave.into())
    }

    /// An interactive shell with job control, in which `$S` is stockade.
    pub fn shell(fixture: &Fixture) -> Self {
        let (master, slave) = Self::open();
        let mut command =
            fixture.program(&["setsid", "--ctty", "--wait", "bash", "--norc", "--noediting", "-i"]);
        command.env("PS1", "prompt>").env("S", tools::stockade()).env("HISTFILE", "/dev/null");
        let end = || slave.try_clone().unwrap();
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let mut pty = Self { master, slave, child, unread: String::new(), raw: Vec::new() };
        pty.expect("prompt>");
        pty
    }

    pub fn send(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, ignoring white space, and discards everything up to it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        assert!(self.shows(text, Duration::from_secs(40)), "no {text:?} in {:?}", self.unread);
    }

    pub fn shows(&mut self, text: &str, patience: Duration) -> bool {
        let wanted: String = text.split_whitespace().collect();
        let deadline = Instant::now() + patience;
        loop {
            if let Some(at) = self.unread.find(&wanted) {
                self.unread.drain(..at + wanted.len());
                return true;
            } else if Instant::now() > deadline {
                return false;
            } else if poll(&mut [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)], 100u16)
                == Ok(1)
            {
                let mut buffer = [0; 1 << 16];
                let read = self.master.read(&mut buffer).unwrap();
                self.raw.extend(&buffer[..read]);
                self.digest();
            }
        }
    }

    /// Moves complete text from `raw` to `unread`, and answers the queries that a TUI waits for.
    fn digest(&mut self) {
        while let Some(&first) = self.raw.first() {
            let end = |from: usize, last: fn(&u8) -> bool| {
                self.raw.iter().skip(from).position(last).map(|at| from + at + 1)
            };
            let length = match (first, self.raw.get(1)) {
                (0x1b, None) => None,
                (0x1b, Some(b'[')) => end(2, |byte| (0x40..0x7f).contains(byte)),
                (0x1b, Some(b']' | b'P' | b'_')) => end(2, |byte| matches!(byte, 7 | b'\\')),
                (0x1b, Some(_)) => Some(2),
                _ => Some(1),
            };
            let Some(length) = length else { return };
            match self.raw.drain(..length).collect::<Vec<_>>()[..] {
                [0x1b, b'[', b'6', b'n'] => self.send("\x1b[1;1R"),
                [0x1b, b'[', b'c'] => self.send("\x1b[?62c"),
                [byte] if byte.is_ascii_graphic() => self.unread.push(byte.into()),
                _ => {}
            }
        }
    }

    pub fn resize(&self, columns: &str, rows: &str) {
        Command::new("stty")
            .args(["cols", columns, "rows", rows])
            .stdin(self.slave.try_clone().unwrap())
            .output_of()
            .ok();
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.slave).unwrap().local_flags.contains(LocalFlags::ICANON)
    }
}

impl Drop for Pty {
    /// Closing the terminal then hangs up on whatever is left.
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
