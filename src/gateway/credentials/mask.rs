//! Takes the secrets out of a server's response. Servers quote a credential in errors, and some
//! hand it back for the next request. Each becomes as many stars, so that lengths stay right.

use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{self, HeaderValue};

use crate::gateway::decoder::Decoder;
use crate::gateway::{Body, lock, strip_hop_headers};

pub const STAR: u8 = b'*';
/// A shorter secret could be in a package by chance, and masking it would damage the package.
const SHORTEST_IN_CONTENT: usize = 12;
const SHORTEST_IN_ERRORS: usize = 4;

pub struct Secrets(Mutex<Vec<String>>);

impl Secrets {
    pub fn new(known: Vec<String>) -> Self {
        Self(Mutex::new(known))
    }

    pub fn add(&self, more: Vec<String>) {
        let mut known = lock(&self.0);
        known.extend(more);
        known.sort();
        known.dedup();
    }

    fn of_length(&self, shortest: usize) -> Vec<String> {
        lock(&self.0).iter().filter(|secret| secret.len() >= shortest).cloned().collect()
    }

    /// `was_gzip_asked_for` says that the tool would unpack the body, which then has to be done here.
    pub fn hide_in(
        &self,
        response: Response<Incoming>,
        was_gzip_asked_for: bool,
    ) -> Response<Body> {
        let (mut head, body) = response.into_parts();
        strip_hop_headers(&mut head.headers);
        // A session's cookie is as good as the credential that opened it.
        head.headers.remove(header::SET_COOKIE);
        head.headers.remove(header::ALT_SVC);
        (head.version, head.extensions) = Default::default();
        let is_error = head.status.is_client_error() || head.status.is_server_error();
        let secrets =
            self.of_length(if is_error { SHORTEST_IN_ERRORS } else { SHORTEST_IN_CONTENT });
        for value in head.headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            cover(&mut bytes, &secrets);
            *value = HeaderValue::try_from(bytes).unwrap_or(HeaderValue::from_static(""));
        }
        let mut decoder = Decoder::None;
        if was_gzip_asked_for && head.headers.contains_key(header::CONTENT_ENCODING) {
            decoder = Decoder::take(&mut head.headers);
            head.headers.remove(header::CONTENT_LENGTH);
        }
        let masked = Masked { body: Some(body), decoder, secrets, held: Vec::new() };
        Response::from_parts(head, masked.boxed_unsync())
    }
}

/// All are found before any is covered, since one secret may hold another.
fn cover(bytes: &mut [u8], secrets: &[String]) {
    let mut places = Vec::new();
    for secret in secrets {
        places.extend(memchr::memmem::find_iter(bytes, secret).map(|at| at..at + secret.len()));
    }
    for place in places {
        bytes[place].fill(STAR);
    }
}

struct Masked {
    /// `None` once it has ended.
    body: Option<Incoming>,
    decoder: Decoder,
    secrets: Vec<String>,
    /// The end of what has come, in which a secret may have begun.
    held: Vec<u8>,
}

impl Masked {
    /// What can go on, now that `piece` has come.
    fn take_in(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.held, piece].concat();
        cover(&mut bytes, &self.secrets);
        let longest = self.secrets.iter().map(String::len).max().unwrap_or(0);
        self.held = bytes.split_off(bytes.len().saturating_sub(longest));
        bytes
    }
}

impl hyper::body::Body for Masked {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while let Some(body) = &mut self.body {
            let onward = match ready!(Pin::new(body).poll_frame(context)) {
                Some(frame) => {
                    let piece = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
                    let piece = self.decoder.decode(piece)?;
                    self.take_in(&piece)
                }
                None => {
                    self.body = None;
                    std::mem::take(&mut self.held)
                }
            };
            if !onward.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(onward.into()))));
            }
        }
        Poll::Ready(None)
    }
}
