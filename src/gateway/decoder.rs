//! Unpacks a response's body piece by piece, so that it can be read on its way.

use std::io::{self, Write};

use hyper::body::Bytes;
use hyper::header;

use super::reading::MAX_EVENT;

/// What a decoder has put out for one piece of input, which may be a bomb.
#[derive(Default)]
pub struct Unpacked(Vec<u8>);

impl Write for Unpacked {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() > MAX_EVENT {
            return Err(io::Error::other("a piece of the response unpacks to over 8 MiB"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub enum Decoder {
    /// Also for an encoding that is not known, which passes unread.
    None,
    Gzip(Box<flate2::write::MultiGzDecoder<Unpacked>>),
    Deflate(flate2::write::ZlibDecoder<Unpacked>),
    Zstd(zstd::stream::write::Decoder<'static, Unpacked>),
}

impl Decoder {
    /// Takes the encoding off the headers, if it is one that is known.
    pub fn take(headers: &mut hyper::HeaderMap) -> Self {
        let name =
            headers.get(header::CONTENT_ENCODING).map(|it| it.as_bytes().to_ascii_lowercase());
        let decoder = match name.as_deref() {
            Some(b"gzip" | b"x-gzip") => {
                Self::Gzip(flate2::write::MultiGzDecoder::new(Unpacked::default()).into())
            }
            Some(b"deflate") => Self::Deflate(flate2::write::ZlibDecoder::new(Unpacked::default())),
            Some(b"zstd") => {
                let decoder = zstd::stream::write::Decoder::new(Unpacked::default());
                // HTTP allows a window of 8 MiB.
                decoder
                    .and_then(|mut it| it.window_log_max(23).map(|()| it))
                    .map_or(Self::None, Self::Zstd)
            }
            _ => Self::None,
        };
        if !matches!(decoder, Self::None) {
            headers.remove(header::CONTENT_ENCODING);
        }
        decoder
    }

    pub fn decode(&mut self, piece: Bytes) -> io::Result<Bytes> {
        let feed =
            |decoder: &mut dyn Write| decoder.write_all(&piece).and_then(|()| decoder.flush());
        let out = match self {
            Self::None => return Ok(piece),
            Self::Gzip(decoder) => feed(decoder).map(|()| decoder.get_mut()),
            Self::Deflate(decoder) => feed(decoder).map(|()| decoder.get_mut()),
            Self::Zstd(decoder) => feed(decoder).map(|()| decoder.get_mut()),
        };
        Ok(std::mem::take(&mut out?.0).into())
    }
}
