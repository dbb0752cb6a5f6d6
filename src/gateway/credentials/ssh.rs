//! Fetching and pushing over ssh. The user's own `ssh` runs outside the sandbox, with arguments that
//! come from the plan alone, and git's exchange with the server passes through here.

use std::io;
use std::pin::pin;
use std::process::Command;
use std::sync::Mutex;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::time::timeout;

use super::Routes;
use super::git_http::OWN_REMOTES_ONLY;
use super::helper::{Band, Input, Replies, SshCall, note};
use super::outside::{self, LAST_OUTPUT, Pipes, Process};
use super::packets::{FLUSH, MAX_IN_BAND};
use super::push::{self, Push};
use crate::gateway::lock;
use crate::gateway::permits::Scope;
use crate::plan::credentials::routes::{Ssh, SshRemote};
use crate::text::clip;

const NAME: &str = "git";
const FETCH: &str = "git-upload-pack";
const PUSH: &str = "git-receive-pack";
const USUAL_PORT: u16 = 22;
/// No questions, and nothing of this host's for the server to use.
const OPTIONS: [&str; 9] = [
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ConnectTimeout=30",
    "ControlMaster=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "RequestTTY=no",
    "SendEnv=GIT_PROTOCOL",
    "ServerAliveInterval=30",
];
const MAX_ANSWER: usize = 16 << 20;

/// What git has the server's shell run.
fn command_line(program: &str, path: &str) -> String {
    format!("{program} '{}'", path.replace('\'', "'\\''").replace('!', "'\\!'"))
}

impl SshCall {
    fn is(&self, program: &str, remote: &SshRemote) -> bool {
        (&self.destination, self.port) == (&remote.destination, remote.port)
            && self.command == command_line(program, &remote.path)
    }
}

/// A push that has gone to the server, and the server's answer so far.
struct Sent {
    push: Push,
    /// The number that its first ref has in the record of uses.
    first: usize,
    answer: Vec<u8>,
}

impl Routes {
    pub(super) async fn serve_ssh(
        &self,
        asked: SshCall,
        input: &mut Input,
        replies: &Replies,
    ) -> io::Result<()> {
        let (ssh, remote, is_push) = match self.choose_remote(&asked) {
            Ok(chosen) => chosen,
            Err(why) => {
                self.uses.refuse(
                    &clip(&format!("ssh {} {}", asked.destination, asked.command), 300),
                    why,
                );
                return replies.send(Band::Declined, note(why).as_bytes()).await;
            }
        };
        replies.send(Band::Accepted, b"").await?;
        let (host, port) = (remote.host(), remote.port.unwrap_or(USUAL_PORT));
        if let Scope::Hosts(rules) = &*self.permits.scope()
            && !rules.iter().any(|rule| rule.matches(host, port))
        {
            let target = format!("{host}:{port}");
            self.uses.refuse_host(&target);
            return replies
                .fail(&format!(
                    "{target} is not an allowed host; the user can add --allow-host {target}"
                ))
                .await;
        }
        if let Err(why) = self.uses.add(NAME, Some(host), if is_push { "push" } else { "fetch" }) {
            return replies.fail(&why).await;
        }
        let mut command = self.ssh_command(ssh, remote, &asked.command);
        // Only version 0 of a push is understood here.
        match asked
            .version
            .filter(|it| !is_push && ["version=1", "version=2"].contains(&it.as_str()))
        {
            Some(version) => command.env("GIT_PROTOCOL", version),
            None => command.env_remove("GIT_PROTOCOL"),
        };
        match Process::start(command) {
            Ok((process, pipes)) => {
                self.relay(process, pipes, is_push.then_some(remote), input, replies).await
            }
            Err(error) => replies.fail(&format!("ssh cannot be run: {error}")).await,
        }
    }

    /// Also says whether it is a push.
    fn choose_remote(&self, asked: &SshCall) -> Result<(&Ssh, &SshRemote, bool), &'static str> {
        let ssh = self.plan.ssh.as_ref().ok_or(OWN_REMOTES_ONLY)?;
        if let Some(remote) = ssh.remotes.iter().find(|remote| asked.is(FETCH, remote)) {
            return Ok((ssh, remote, false));
        }
        let pushed_to =
            ssh.remotes.iter().find(|remote| remote.takes_pushes && asked.is(PUSH, remote));
        match pushed_to {
            Some(_) if self.permits.branches().is_empty() => Err(push::NOT_ALLOWED),
            Some(remote) => Ok((ssh, remote, true)),
            None if asked.command.starts_with("git-lfs-") => {
                Err("your ssh keys are not used for Git LFS")
            }
            None => Err(OWN_REMOTES_ONLY),
        }
    }

    fn ssh_command(&self, ssh: &Ssh, remote: &SshRemote, line: &str) -> Command {
        let mut command = self.outside.command(&["sh", "-c"]);
        let start = outside::by_variable(&mut command, "SSH", &ssh.command);
        command.args([&format!("{start} '\"$@\"'"), "ssh"]);
        for option in OPTIONS {
            command.args(["-o", option]);
        }
        if let Some(port) = remote.port {
            command.args(["-p", &port.to_string()]);
        }
        command.args([&remote.destination, line]);
        command
    }

    /// `pushed_to` is `None` for a fetch.
    async fn relay(
        &self,
        mut process: Process,
        pipes: Pipes,
        pushed_to: Option<&SshRemote>,
        input: &mut Input,
        replies: &Replies,
    ) -> io::Result<()> {
        let sent = Mutex::new(None::<Sent>);
        let Pipes { input: mut to_server, output, errors } = pipes;
        let up = async {
            let mut may_go_on = true;
            if let Some(remote) = pushed_to {
                may_go_on = self.start_push(remote, input, &mut to_server, replies, &sent).await?;
            }
            if may_go_on {
                tokio::io::copy(input, &mut to_server).await?;
            }
            drop(to_server);
            io::Result::Ok(())
        };
        let keep_answer = |piece: &[u8]| {
            if let Some(sent) = lock(&sent).as_mut().filter(|sent| sent.answer.len() < MAX_ANSWER) {
                sent.answer.extend(piece);
            }
        };
        let mut down = pin!(pass_on(output, Band::Output, replies, keep_answer));
        let mut aside = pin!(async {
            let _ = tokio::join!(up, pass_on(errors, Band::Errors, replies, |_| {}));
        });
        let mut is_aside_done = false;
        let ended = tokio::select! {
            ended = &mut down => ended,
            () = &mut aside => {
                is_aside_done = true;
                down.await
            }
        };
        if let Some((Sent { mut push, first, answer }, remote)) = lock(&sent).take().zip(pushed_to)
        {
            push.read_report(&answer);
            self.uses.update_refs(NAME, remote.host(), first, &push.updates);
        }
        ended?;
        let code = process.wait().await;
        // ssh says last why it failed.
        if code != 0 && !is_aside_done {
            let _ = timeout(LAST_OUTPUT, aside).await;
        }
        replies.exit(code).await
    }

    /// Reads the updates and sends them on. If they are refused, the server gets none, and this
    /// returns false once git has had the refusal.
    async fn start_push(
        &self,
        remote: &SshRemote,
        input: &mut Input,
        to_server: &mut Sender,
        replies: &Replies,
        sent: &Mutex<Option<Sent>>,
    ) -> io::Result<bool> {
        let (host, mut start) = (remote.host(), Vec::new());
        let read = loop {
            match Push::parse(&start, &remote.path).transpose() {
                Some(read) => break read,
                None if input.read_buf(&mut start).await? == 0 => return Ok(false),
                None => {}
            }
        };
        let why = match read {
            Ok(push) => {
                if let Err(report) = self.judge_push(&push, host).await {
                    replies.send(Band::Output, &report).await?;
                    // Git sends its whole pack before it reads the report.
                    tokio::io::copy(input, &mut tokio::io::sink()).await?;
                    return to_server.write_all(FLUSH).await.map(|()| false);
                }
                match self.uses.add_refs(NAME, host, &push.updates) {
                    Ok(first) => {
                        *lock(sent) = Some(Sent { push, first, answer: Vec::new() });
                        return to_server.write_all(&start).await.map(|()| true);
                    }
                    Err(why) => why,
                }
            }
            Err(why) => why,
        };
        self.uses.refuse(&format!("push to {host}"), &why);
        replies.send(Band::Errors, note(&why).as_bytes()).await.map(|()| false)
    }
}

async fn pass_on(
    mut from: Receiver,
    band: Band,
    replies: &Replies,
    watch: impl Fn(&[u8]),
) -> io::Result<()> {
    let mut buffer = vec![0; MAX_IN_BAND];
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        watch(&buffer[..length]);
        replies.send(band, &buffer[..length]).await?;
    }
}
