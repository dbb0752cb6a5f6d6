//! Runs the user's own programs that hold a credential: helpers, ssh, and those that sign. Each gets
//! a session of its own, so that it cannot take the agent's terminal to ask a question.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::time::timeout;

use crate::plan::credentials::routes::Credentials;
use crate::plan::outside::Outside;

const HELPER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_OUTPUT: u64 = 1 << 20;
/// How long a program's output is read after its end. A daemon that it started may hold the pipes.
pub const LAST_OUTPUT: Duration = Duration::from_millis(100);
const FAILED: i32 = 255;

pub struct Programs {
    place: Outside,
    pub scratch: PathBuf,
}

/// Dropping it ends the program's whole group, unless the program has ended by itself.
pub struct Process {
    child: Child,
    has_ended: bool,
}

pub struct Pipes {
    pub input: Sender,
    pub output: Receiver,
    pub errors: Receiver,
}

pub struct Output {
    pub code: i32,
    pub output: Vec<u8>,
    pub errors: Vec<u8>,
}

impl Programs {
    pub fn new(plan: &Credentials, scratch: PathBuf) -> Self {
        Self { place: plan.outside.clone(), scratch }
    }

    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = self.place.command(words);
        // gpg's agent opens the terminal that this names.
        command.env("GPG_TTY", "/dev/null");
        command
    }

    /// What a helper prints. A failure is worded to follow the helper's name, and never quotes it.
    pub async fn ask(&self, command: Command, input: &[u8]) -> Result<String, String> {
        let Output { code, output, .. } = run(command, input, HELPER_TIMEOUT).await?;
        if code != 0 || output.trim_ascii().is_empty() {
            return Err("gave no credential, or wanted to ask for one".into());
        }
        Ok(String::from_utf8_lossy(&output).into_owned())
    }
}

/// Shell that runs `line`, followed by whatever is put after it. The line may hold a password, and
/// the agent can read any process's arguments, so it goes in a variable of `command`'s.
pub fn by_variable(command: &mut Command, name: &str, line: &str) -> String {
    command.env(format!("STOCKADE_LINE_{name}"), line);
    format!("eval \"$STOCKADE_LINE_{name}\"")
}

pub async fn run(command: Command, input: &[u8], limit: Duration) -> Result<Output, String> {
    let (mut process, pipes) =
        Process::start(command).map_err(|error| format!("cannot be run: {error}"))?;
    let Pipes { input: mut sender, output: from_output, errors: from_errors } = pipes;
    let (mut output, mut errors) = (Vec::new(), Vec::new());
    let exchange = async {
        let (mut from_output, mut from_errors) =
            (from_output.take(MAX_OUTPUT), from_errors.take(MAX_OUTPUT));
        // A program that does not read its input says why by its exit code.
        let write = async move { sender.write_all(input).await };
        let _ = tokio::join!(
            write,
            from_output.read_to_end(&mut output),
            from_errors.read_to_end(&mut errors)
        );
    };
    let ended = timeout(limit, async {
        let mut exchange = pin!(exchange);
        tokio::select! {
                    () = &mut exchange => {}
                    _ = process.wait() => {
         let _ = timeout(LAST_OUTPUT, exchange).await;
        }
                }
        process.wait().await
    });
    let code = ended.await.map_err(|_| format!("did not answer in {} seconds", limit.as_secs()))?;
    Ok(Output { code, output, errors })
}

impl Process {
    pub fn start(mut command: Command) -> io::Result<(Self, Pipes)> {
        stockade_keeper::sys::signals::detach(&mut command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Self { child: command.spawn()?, has_ended: false };
        let Child { stdin, stdout, stderr, .. } = &mut process.child;
        let (Some(input), Some(output), Some(errors)) =
            (stdin.take(), stdout.take(), stderr.take())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let pipes = Pipes {
            input: Sender::from_owned_fd(input.into())?,
            output: Receiver::from_owned_fd(output.into())?,
            errors: Receiver::from_owned_fd(errors.into())?,
        };
        Ok((process, pipes))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// The exit code. The process is not reaped yet, so its id stays its own.
    pub async fn wait(&mut self) -> i32 {
        let pid = self.pid();
        let wait = move || waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        let status = tokio::task::spawn_blocking(wait).await;
        self.has_ended = true;
        if let Ok(Ok(WaitStatus::Exited(_, code))) = status { code } else { FAILED }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = killpg(self.pid(), Signal::SIGKILL);
        }
        let _ = self.child.wait();
    }
}
