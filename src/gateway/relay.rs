//! Passes a provider's response on piece by piece, reading it on the way. The meter hears of each
//! piece before the agent has it, and a key that the provider quotes is taken out.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{self, HeaderValue};
use tokio::time::{Instant, Sleep, sleep, timeout};
use tracing::{Span, info, trace};

use super::decoder::Decoder;
use super::reading::{self, MAX_EVENT, Reading};
use super::{Body, explain, strip_hop_headers, whole};
use crate::gateway::meter::{Exchange, Failure, Meter, State};
use crate::plan::keys::Keys;
use crate::receipt::usage::Tokens;
use crate::text;

/// How much of an error's body is read, and for how long.
const MAX_ERROR: usize = 256 << 10;
const ERROR_TIMEOUT: Duration = Duration::from_secs(10);
/// Where an error's message is cut for the receipt.
const MAX_MESSAGE: usize = 300;

/// Keeps the meter's entry for one request. Dropping it means that the request was cancelled.
pub struct Witness {
    meter: Arc<Meter>,
    /// As the meter has it; `None` for a call without usage.
    metered: Option<Exchange>,
    keys: Arc<Keys>,
    reading: Reading,
    /// The wrong model is answering. Its usage is still read, and the agent gets none of it.
    barred: bool,
    /// The request's, which the server has left by the time it asks for the body.
    span: Span,
}

impl Witness {
    pub fn new(meter: Arc<Meter>, metered: Option<Exchange>, keys: Arc<Keys>) -> Self {
        Self {
            meter,
            metered,
            keys,
            reading: Reading::default(),
            barred: false,
            span: Span::current(),
        }
    }

    fn scrub(&self, bytes: Bytes) -> Bytes {
        self.keys.scrub(&bytes).map_or(bytes, Bytes::from)
    }

    /// Tells the meter how far the request has got. An error in the response itself wins over `error`.
    pub fn report(&mut self, state: State, mut error: Option<Failure>) {
        let read = &self.reading;
        if let Some(message) = &read.error {
            error = Some(Failure { http_status: None, message: message.clone() });
        }
        if let Some(Failure { message, .. }) = &mut error {
            self.keys.scrub_text(message);
            *message = text::clip(message, MAX_MESSAGE);
        }
        let Some(metered) = self.metered.as_mut().filter(|it| it.state == State::Open) else {
            return;
        };
        let now = Exchange { request: metered.request, state, error, ..read.exchange.clone() };
        // Some protocols repeat their running counts in every event.
        let is_news = (state, &now.id, &now.model, now.tokens.is_some())
            != (State::Open, &metered.id, &metered.model, metered.tokens.is_some());
        if is_news {
            let _entered = self.span.enter();
            self.barred |= !self.meter.update(&now);
            log_progress(&now, self.barred);
            *metered = now;
        }
    }

    fn end_stream(&mut self, end: StreamEnd) {
        let state = self.reading.state(matches!(end, StreamEnd::ByProvider));
        let why = match (state, end) {
            (State::Finished, _) => None,
            (_, StreamEnd::Broken(why)) => Some(why),
            (State::Cut, StreamEnd::ByProvider) => Some("the response broke off"),
            (State::Unread, _) if !self.reading.exchange.is_response() => {
                Some("the response is in no protocol that is known")
            }
            _ => None,
        };
        if let Some(why) = why
            && self.metered.is_some()
        {
            info!(parent: &self.span, why, "the response gave no final usage");
        }
        self.report(state, why.map(|why| Failure { http_status: None, message: why.into() }));
    }
}

#[derive(Clone, Copy)]
enum StreamEnd<'a> {
    ByProvider,
    /// The agent hung up, or the run ended.
    Cancelled,
    Broken(&'a str),
}

/// The message of an error is the provider's text, which may quote the request, so it is left out.
fn log_progress(exchange: &Exchange, withheld: bool) {
    let Exchange { state, id, model, tokens, .. } = exchange;
    let (id, served_model) = (id.as_deref(), model.as_deref());
    if *state == State::Open {
        trace!(id, served_model, withheld, "the response began");
    } else {
        let (input, output) = (tokens.map(Tokens::prompt), tokens.map(|tokens| tokens.output));
        info!(?state, id, served_model, input, output, withheld, "the request ended");
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.end_stream(StreamEnd::Cancelled);
    }
}

pub async fn respond(
    response: Response<Incoming>,
    mut witness: Witness,
    model_timeout: Duration,
) -> Response<Body> {
    let (mut head, mut body) = response.into_parts();
    strip_hop_headers(&mut head.headers);
    // Without a length, the agent cannot have a whole response before the meter does.
    head.headers.remove(header::CONTENT_LENGTH);
    (head.version, head.extensions) = Default::default();
    for value in head.headers.values_mut() {
        if let Some(Ok(scrubbed)) = witness.keys.scrub(value.as_bytes()).map(HeaderValue::try_from)
        {
            *value = scrubbed;
        }
    }
    witness.reading.announced =
        head.headers.get("openai-model").and_then(|it| Some(it.to_str().ok()?.into()));
    let mut decoder = Decoder::take(&mut head.headers);
    if head.status.is_success() {
        let timer = Box::pin(sleep(model_timeout));
        let held = (witness.metered.is_some() && witness.meter.requires_model()).then(Vec::new);
        let relay = Relay { body, decoder, witness, model_timeout, timer, held, last: None };
        return Response::from_parts(head, relay.boxed_unsync());
    }
    // An error is read whole, since this is where providers quote a key.
    let mut bytes = Vec::new();
    let read = async {
        while bytes.len() < MAX_ERROR {
            bytes.extend(decoder.decode(body.frame().await?.ok()?.into_data().ok()?).ok()?);
        }
        Some(())
    };
    let _ = timeout(model_timeout.min(ERROR_TIMEOUT), read).await;
    let bytes = witness.scrub(bytes.into());
    let message = reading::error_message(&bytes).unwrap_or(head.status.to_string());
    witness
        .report(State::Refused, Some(Failure { http_status: Some(head.status.as_u16()), message }));
    Response::from_parts(head, whole(bytes))
}

struct Relay {
    body: Incoming,
    decoder: Decoder,
    witness: Witness,
    model_timeout: Duration,
    timer: Pin<Box<Sleep>>,
    /// A response that is not streamed names its model at the end, so under a pin it waits here.
    held: Option<Vec<u8>>,
    /// How the body ends. This is held back for one turn, in which the server sends the rest.
    last: Option<io::Result<()>>,
}

impl Relay {
    fn next_piece(&mut self, context: &mut Context) -> Poll<Result<Option<Bytes>, String>> {
        let Poll::Ready(frame) = hyper::body::Body::poll_frame(Pin::new(&mut self.body), context)
        else {
            ready!(self.timer.as_mut().poll(context));
            return Poll::Ready(Err("the response stalled".into()));
        };
        self.timer.as_mut().reset(Instant::now() + self.model_timeout);
        let broke =
            |error: &dyn std::error::Error| format!("the response broke off: {}", explain(error));
        let Some(frame) = frame else { return Poll::Ready(Ok(None)) };
        let piece = frame.map_err(|error| broke(&error))?.into_data().unwrap_or_default();
        Poll::Ready(self.decoder.decode(piece).map(Some).map_err(|error| broke(&error)))
    }
}

impl hyper::body::Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(last) = self.last.take() {
            return Poll::Ready(last.err().map(Err));
        }
        let next = ready!(self.next_piece(context));
        let Self { witness, held, last, .. } = &mut *self;
        let mut onward = Bytes::new();
        match next {
            Ok(Some(piece)) => {
                onward = witness.scrub(piece);
                if witness.metered.is_some() {
                    witness.reading.feed(&onward);
                    let is_done = witness.reading.is_done();
                    witness.report(
                        if is_done { witness.reading.state(true) } else { State::Open },
                        None,
                    );
                }
                if witness.reading.is_json == Some(true)
                    && let Some(held) = held
                {
                    held.extend(std::mem::take(&mut onward));
                    held.truncate(MAX_EVENT);
                }
            }
            Ok(None) => {
                witness.reading.finish();
                witness.end_stream(StreamEnd::ByProvider);
                onward = held.take().unwrap_or_default().into();
                *last = Some(if witness.barred {
                    Err(io::Error::other("the wrong model answered"))
                } else {
                    Ok(())
                });
            }
            Err(why) => {
                witness.end_stream(StreamEnd::Broken(&why));
                *last = Some(Err(io::Error::other(why)));
            }
        }
        if !witness.barred && !onward.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(onward))));
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}
