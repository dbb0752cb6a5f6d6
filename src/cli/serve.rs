//! `serve`: the service on a unix socket, over HTTP, or both.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;

use nix::sys::stat::{Mode, umask};

use super::output;
use crate::error::{Code, Error, Result};
use crate::plan::host::Host;
use crate::service::{Service, history, mcp, rpc};
use crate::session::token::Token;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("where").required(true).multiple(true)))]
pub struct Serve {
    /// Serve JSON-RPC on this unix socket
    #[arg(long, group = "where", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Serve the operator's MCP tools on this loopback address, such as 127.0.0.1:8700
    #[arg(long, group = "where", value_name = "ADDRESS", value_parser = loopback)]
    http: Option<SocketAddr>,
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.replace("localhost:", "127.0.0.1:").parse::<SocketAddr>().ok();
    address.filter(|it| it.ip().is_loopback()).ok_or("expected a loopback address and a port")
}

fn unusable(place: impl std::fmt::Display, error: std::io::Error) -> Error {
    Code::InvalidArguments.error(
        format!("cannot listen on {place}: {error}"),
        "Choose another place, or end the service that is there.",
    )
}

fn listen(path: &Path) -> Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path)
            .is_err_and(|it| it.kind() == std::io::ErrorKind::ConnectionRefused)
    {
        // A service that was killed has left it.
        let _ = fs::remove_file(path);
    }
    let before = umask(Mode::from_bits_truncate(0o177));
    let listener = UnixListener::bind(path);
    umask(before);
    listener.map_err(|error| unusable(path.display(), error))
}

impl Serve {
    pub fn execute(self, host: &Host) -> Result<()> {
        Token::provide_for_operator(&host.state_dir)?;
        let service = Arc::new(Service::new(host)?);
        let http = self
            .http
            .map(|address| TcpListener::bind(address).map_err(|it| unusable(address, it)))
            .transpose()?;
        let socket = self.socket.as_deref().map(listen).transpose()?;
        let (end, ended) = mpsc::channel();
        let signalled = end.clone();
        super::on_signal(move |_| drop(signalled.send(Ok(()))))?;

        let mut places: Vec<_> =
            self.socket.iter().map(|path| path.display().to_string()).collect();
        places.extend(
            http.iter().filter_map(|it| it.local_addr().ok()).map(|at| format!("http://{at}/mcp")),
        );
        if let Some(listener) = socket {
            let service = Arc::clone(&service);
            thread::spawn(move || rpc::serve(&listener, &service));
        }
        if let Some(listener) = http {
            let service = Arc::clone(&service);
            thread::spawn(move || end.send(mcp::http::serve(listener, service)));
        }
        let for_recovery = Arc::clone(&service);
        // Looking at a session gives a run that was cut off its receipt.
        thread::spawn(move || history::list(&for_recovery.state).is_ok());
        output::note(places.iter().map(|place| format!("stockade: listening on {place}")));
        output::note([format!(
            "stockade: the operator's token is in {}/operator.token",
            host.state_dir.display()
        )]);

        let outcome = ended.recv().unwrap_or(Ok(()));
        if let Some(path) = &self.socket {
            let _ = fs::remove_file(path);
        }
        service.runs.stop_all();
        outcome
    }
}
