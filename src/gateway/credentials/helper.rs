//! The exchange with the program that git runs in place of `ssh` and of a signing program.
//!
//! The helper upgrades a connection, and sends an [`Ask`] on one line and then its input. The
//! supervisor answers in packets, each on a [`Band`].

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tracing::debug;

use super::{Permit, Routes, packets};
use crate::gateway::{Body, egress, whole};
use crate::text::printable;

/// Follows the token in the path of the helper's request.
pub const PATH: &str = "helper";
pub const PROTOCOL: &str = "stockade-helper";
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ASK: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Ssh(SshCall),
    /// `key` is as git names it. For ssh, that is a public key, or a path that may start with `~/`.
    Sign {
        key: String,
    },
    /// The public halves of the gpg keys that sign.
    PublicKeys,
}

/// What git wants `ssh` to run.
#[derive(Serialize, Deserialize)]
pub struct SshCall {
    pub destination: String,
    pub port: Option<u16>,
    pub command: String,
    /// The value of `GIT_PROTOCOL`.
    pub version: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Band {
    /// The supervisor will do it, and wants the input.
    Accepted,
    /// The helper should run the confined program instead. Any text is for its standard error.
    Declined,
    Output,
    Errors,
    /// One byte: the exit code.
    Exit,
}

impl Band {
    pub const ALL: [Self; 5] =
        [Self::Accepted, Self::Declined, Self::Output, Self::Errors, Self::Exit];
}

pub(super) type Input = BufReader<ReadHalf<TokioIo<Upgraded>>>;

pub(super) struct Replies(tokio::sync::Mutex<WriteHalf<TokioIo<Upgraded>>>);

impl Replies {
    pub async fn send(&self, band: Band, data: &[u8]) -> io::Result<()> {
        self.0.lock().await.write_all(&packets::in_band(band as u8, data)).await
    }

    /// The end of the helper's input says nothing, since git ends that before it has its answer.
    async fn until_gone(&self) -> io::Error {
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            if let Err(error) = self.send(Band::Errors, b"").await {
                return error;
            }
        }
    }

    pub async fn exit(&self, code: i32) -> io::Result<()> {
        self.send(Band::Exit, &[code as u8]).await
    }

    pub async fn fail(&self, why: &str) -> io::Result<()> {
        self.send(Band::Errors, note(why).as_bytes()).await?;
        self.exit(1).await
    }
}

/// A line for the helper's standard error.
pub(super) fn note(why: &str) -> String {
    format!("stockade: {}\n", printable(why))
}

impl Routes {
    pub(super) fn start_helper(
        self: Arc<Self>,
        request: Request<Incoming>,
        permit: Permit,
    ) -> Response<Body> {
        if let Some(refusal) = egress::refusal_if_crowded(&permit) {
            return refusal;
        }
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = self.serve_helper(request).await {
                debug!(%error, "the exchange with git's helper broke off");
            }
        });
        let mut response = Response::new(whole(""));
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        response.headers_mut().insert(header::UPGRADE, HeaderValue::from_static(PROTOCOL));
        response
    }

    async fn serve_helper(&self, request: Request<Incoming>) -> io::Result<()> {
        let upgraded = hyper::upgrade::on(request).await.map_err(io::Error::other)?;
        let (input, replies) = tokio::io::split(TokioIo::new(upgraded));
        let (mut input, replies) = (BufReader::new(input), Replies(replies.into()));
        let mut line = Vec::new();
        (&mut input).take(MAX_ASK).read_until(b'\n', &mut line).await?;
        let ask = serde_json::from_slice(&line)?;
        let serve = async {
            let limit = if matches!(ask, Ask::Ssh(_)) { &self.over_ssh } else { &self.costly };
            let _place = limit.acquire().await;
            match ask {
                Ask::Ssh(call) => self.serve_ssh(call, &mut input, &replies).await,
                Ask::Sign { key } => self.sign(&key, &mut input, &replies).await,
                Ask::PublicKeys => self.export_keys(&replies).await,
            }
        };
        tokio::select! {
            served = serve => served?,
            error = replies.until_gone() => return Err(error),
        }
        // Closing with input unread would reset the connection, and the last replies could be lost.
        tokio::io::copy(&mut input, &mut tokio::io::sink()).await.map(drop)
    }
}
