//! The hidden command that git runs, inside a run, in place of `ssh` and of a signing program. It
//! hands the work to the supervisor, which has the keys. What the supervisor declines goes to the
//! program that git would have run, confined as this is.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::error::{Code, Context, Result};
use crate::gateway::credentials::helper::{Ask, Band, PATH, PROTOCOL, SshCall};
use crate::gateway::credentials::packets;
use crate::plan::credentials::routes::ADDRESS_PREFIX;
use crate::plan::credentials::{HELPER_VARIABLE, SIGNING_ROLE, SSH_ROLE};

/// How git names the file into which it puts a public key from its config.
const LITERAL_KEY_FILE: &str = ".git_signing_key_tmp";

pub fn execute(arguments: &[OsString]) -> Result<u8> {
    let [role, program, arguments @ ..] = arguments else {
        let remedy = "This command is for stockade's own use.";
        return Err(Code::InvalidArguments.error("a role and a program are needed", remedy));
    };
    let confined = || {
        let mut command = Command::new("sh");
        command.arg("-c").arg(format!("exec {} \"$@\"", program.display())).arg(program);
        command
    };
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let mut command = confined();
    let done = match words[..] {
        _ if role == SSH_ROLE => connect(&words),
        _ if role != SIGNING_ROLE => Ok(None),
        ["--status-fd=2", "-bsau", key] => {
            exchange(&Ask::Sign { key: key.into() }, io::stdin(), &mut io::stdout())
        }
        ["-Y", "sign", "-n", "git", "-f", key, .., file] => sign_with_ssh(key, file),
        _ if words.contains(&"--verify") => import_keys(confined()).map(|trusted| {
            command.args(trusted.iter().map(|key| format!("--trusted-key={key}")));
            None
        }),
        _ => Ok(None),
    };
    match done.step("reach the supervisor")? {
        Some(code) => Ok(code),
        None => Err(command.args(arguments).exec()).step("run git's own program"),
    }
}

/// Git's arguments for ssh are some options, the host and a command.
fn connect(words: &[&str]) -> io::Result<Option<u8>> {
    let [options @ .., destination, command] = words else { return Ok(None) };
    let port =
        options.windows(2).find(|pair| pair[0] == "-p").and_then(|pair| pair[1].parse().ok());
    let (destination, command) = (destination.to_string(), command.to_string());
    let ask = Ask::Ssh(SshCall {
        destination,
        port,
        command,
        version: std::env::var("GIT_PROTOCOL").ok(),
    });
    // The usual handle would hold bytes back until a line ends.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    exchange(&ask, io::stdin(), &mut output)
}

fn sign_with_ssh(key: &str, file: &str) -> io::Result<Option<u8>> {
    let home = std::env::var("HOME").unwrap_or_default();
    let key = match Path::new(key).strip_prefix(home) {
        _ if key.contains(LITERAL_KEY_FILE) => std::fs::read_to_string(key)?,
        Ok(rest) => format!("~/{}", rest.display()),
        Err(_) => key.to_owned(),
    };
    let mut signature = Vec::new();
    let code = exchange(&Ask::Sign { key }, File::open(file)?, &mut signature)?;
    if code == Some(0) {
        std::fs::write(format!("{file}.sig"), signature)?;
    }
    Ok(code)
}

/// Gives the run's gpg the user's public keys. Returns their fingerprints.
fn import_keys(mut gpg: Command) -> io::Result<Vec<String>> {
    let mut keys = tempfile::tempfile()?;
    if exchange(&Ask::PublicKeys, io::empty(), &mut keys)? != Some(0) {
        return Ok(Vec::new());
    }
    io::Seek::rewind(&mut keys)?;
    gpg.args(["--batch", "--no-autostart", "--status-fd=1", "--import"]);
    let status = gpg.stdin(keys).stderr(Stdio::null()).output()?.stdout;
    let fingerprint =
        |line: &str| Some(line.strip_prefix("[GNUPG:] IMPORT_OK ")?.split(' ').nth(1)?.to_owned());
    Ok(String::from_utf8_lossy(&status).lines().filter_map(fingerprint).collect())
}

/// Returns the exit code, or `None` if the supervisor declines, in which case no input has been read.
fn exchange(
    ask: &Ask,
    input: impl Read + Send + 'static,
    output: &mut impl Write,
) -> io::Result<Option<u8>> {
    let mut replies = open(ask)?;
    let mut input = Some(input);
    loop {
        let (band, data) = read_packet(&mut replies)?;
        match band {
            Band::Accepted => {
                let (mut socket, Some(mut input)) = (replies.get_ref().try_clone()?, input.take())
                else {
                    continue;
                };
                std::thread::spawn(move || {
                    let _ = io::copy(&mut input, &mut socket);
                    socket.shutdown(Shutdown::Write)
                });
            }
            Band::Declined => return io::stderr().write_all(&data).map(|()| None),
            Band::Output => output.write_all(&data).and_then(|()| output.flush())?,
            Band::Errors => io::stderr().write_all(&data)?,
            Band::Exit => return Ok(Some(data.first().copied().unwrap_or(1))),
        }
    }
}

fn open(ask: &Ask) -> io::Result<BufReader<TcpStream>> {
    let access = std::env::var(HELPER_VARIABLE).unwrap_or_default();
    let (port, token) = access.split_once(':').ok_or(io::ErrorKind::InvalidInput)?;
    let mut socket = TcpStream::connect(format!("127.0.0.1:{port}"))?;
    socket.set_nodelay(true)?;
    let request = format!(
        "GET {ADDRESS_PREFIX}{token}/{PATH} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: upgrade\r\nupgrade: {PROTOCOL}\r\n\r\n"
    );
    socket.write_all(request.as_bytes())?;
    let mut replies = BufReader::new(socket);
    let head: Vec<_> =
        (&mut replies).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let status = head.first().map_or("no answer", String::as_str);
    if !status.starts_with("HTTP/1.1 101") {
        return Err(io::Error::other(status));
    }
    replies.get_mut().write_all(format!("{}\n", serde_json::to_string(ask)?).as_bytes())?;
    Ok(replies)
}

fn read_packet(replies: &mut impl Read) -> io::Result<(Band, Vec<u8>)> {
    let mut header = [0; packets::HEADER + 1];
    replies.read_exact(&mut header)?;
    let length =
        packets::length(&header[..packets::HEADER]).and_then(|it| it.checked_sub(header.len()));
    let band = Band::ALL.get(usize::from(header[packets::HEADER]));
    let (length, &band) = length.zip(band).ok_or(io::ErrorKind::InvalidData)?;
    let mut data = vec![0; length];
    replies.read_exact(&mut data).map(|()| (band, data))
}
