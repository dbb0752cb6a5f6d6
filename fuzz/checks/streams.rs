//! What the gateway reads from a response depends neither on how it is cut into chunks nor on how
//! its lines end. Input: a line whose bytes are the chunks' sizes, then the body.

use crate::gateway::reading::{Reading, error_message};
use crate::text;

pub fn check(data: &[u8]) {
    let Some((sizes, body)) = super::heading(data) else { return };
    error_message(body);
    let whole = outcome([body]);
    assert_eq!(whole, outcome(body.chunks(1)));
    let mut rest = body;
    let chunks = sizes.bytes().map(|size| rest.split_off(..rest.len().min(size.into())));
    let chunks: Vec<_> = chunks.flatten().collect();
    assert_eq!(whole, outcome(chunks.into_iter().chain([rest])));
    if !body.contains(&b'\r')
        && let Some(crlf) = text::replace(body, b"\n", b"\r\n")
    {
        assert_eq!(whole, outcome(crlf.chunks(3)));
    }
}

fn outcome<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut reading = Reading::default();
    for chunk in chunks {
        reading.feed(chunk);
    }
    let if_cut = reading.state(false);
    reading.finish();
    format!("{:?}", (if_cut, reading.state(true), reading.exchange, reading.error))
}
