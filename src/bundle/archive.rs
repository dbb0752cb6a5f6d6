//! The file format: a tar of the manifest and then its files, in one zstd frame. A skippable frame
//! follows with the SHA-256 of those bytes, since some of a frame's bits do not show in its content.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha2::{Digest, Sha256};
use tar::{Archive, Builder, EntryType};

use super::invalid;
use super::manifest::{self, ListedFile, MAX_DOCUMENT, MAX_NAME, Manifest, too_large};
use crate::error::{Context, Error, Result};
use crate::files::dir::Dir;
use crate::text;

/// A skippable frame's magic number and length.
pub const TRAILER: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 32, 0, 0, 0];
/// The decoder's memory, as a power of two.
const MAX_WINDOW: u32 = 23;
/// The zeros that may end a tar.
const MAX_PADDING: u64 = 10 << 10;

/// Digests what passes through.
pub struct Digesting<T> {
    pub inner: T,
    pub hasher: Sha256,
}

impl<T> Digesting<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hasher: Sha256::new() }
    }
}

impl<W: Write> Write for Digesting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&written| self.hasher.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<R: Read> Read for Digesting<BufReader<R>> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&read| self.hasher.update(&buffer[..read]))
    }
}

impl<R: Read> BufRead for Digesting<BufReader<R>> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.hasher.update(&self.inner.buffer()[..amount]);
        self.inner.consume(amount);
    }
}

pub(super) fn pack<'a>(
    manifest: &Manifest,
    content: impl Fn(&ListedFile) -> io::Result<Box<dyn Read + 'a>>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut tar = Builder::new(zstd::Encoder::new(Digesting::new(out), 3)?);
    let mut append = |path: &Path, size, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        tar.append_data(&mut header, path, content.take(size))
    };
    let list = manifest.text(Path::new(""))?;
    append(manifest::NAME.as_ref(), list.len() as u64, &mut list.as_bytes())?;
    manifest.held().try_for_each(|entry| append(&entry.path, entry.size, &mut content(entry)?))?;
    let Digesting { inner: out, hasher } = tar.into_inner()?.finish()?;
    out.write_all(&[&TRAILER[..], &hasher.finalize()].concat()).and_then(|()| out.flush())
}

fn damaged(error: io::Error) -> Error {
    invalid(format!("it is damaged, or no bundle: {error}"))
}

/// The next file and its name. Raw entries are read, since the crate bounds no name's length.
fn next_file<'a, R: Read>(
    entries: &mut tar::Entries<'a, R>,
) -> Result<Option<(Vec<u8>, tar::Entry<'a, R>)>> {
    let mut long_name = None;
    while let Some(mut entry) = entries.next().transpose().map_err(damaged)? {
        let kind = entry.header().entry_type();
        if kind.is_gnu_longname() && long_name.is_none() && entry.size() <= MAX_NAME as u64 + 1 {
            let name: &mut Vec<u8> = long_name.insert(Vec::new());
            entry.read_to_end(name).map_err(damaged)?;
            name.pop_if(|last| *last == 0);
            continue;
        }
        let name = long_name.unwrap_or_else(|| entry.header().path_bytes().into_owned());
        return match kind {
            EntryType::Regular => Ok(Some((name, entry))),
            _ => Err(invalid(format!("{} is not a regular file", name.escape_ascii()))),
        };
    }
    long_name.map_or(Ok(None), |_| Err(invalid("it ends after a name")))
}

/// Unpacks a bundle into an empty directory. Only what its manifest lists is written, and that is
/// at most `limit` bytes. After an error, the directory is to be thrown away.
pub fn unpack(input: impl Read, into: &Path, limit: u64) -> Result<Manifest> {
    let dir = Dir::open(into).store("open", into)?;
    let decoder = zstd::Decoder::with_buffer(Digesting::new(BufReader::new(input)));
    let mut decoder = decoder.map_err(damaged)?.single_frame();
    decoder.window_log_max(MAX_WINDOW).map_err(damaged)?;
    let mut archive = Archive::new(decoder);
    let mut entries = archive.entries().map_err(damaged)?.raw(true);

    let first = next_file(&mut entries)?.filter(|(name, _)| name == manifest::NAME.as_bytes());
    let (_, list) = first.ok_or_else(|| invalid("it does not begin with a manifest"))?;
    if list.size() > MAX_DOCUMENT {
        return Err(too_large(format!("its manifest is larger than {} MiB", MAX_DOCUMENT >> 20)));
    }
    let manifest = Manifest::read(BufReader::new(list))?;
    manifest.check_whole(limit)?;
    let mut expected = manifest.held();
    while let Some((name, content)) = next_file(&mut entries)? {
        let entry = expected.next().filter(|entry| entry.path.as_os_str().as_bytes() == name);
        let unlisted = || invalid(format!("{} is not next in its manifest", name.escape_ascii()));
        extract(entry.ok_or_else(unlisted)?, content, &dir, into)?;
    }
    if let Some(entry) = expected.next() {
        return Err(invalid(format!("it lacks {}", entry.path.display())));
    }
    drop(expected);

    let (mut decoder, mut rest) = (archive.into_inner(), Vec::new());
    (&mut decoder).take(MAX_PADDING).read_to_end(&mut rest).map_err(damaged)?;
    if rest.len() as u64 == MAX_PADDING || rest.iter().any(|&byte| byte != 0) {
        return Err(invalid("it holds more after its last file"));
    }
    let (Digesting { inner, hasher }, mut trailer) = (decoder.finish(), Vec::new());
    inner.take(64).read_to_end(&mut trailer).map_err(damaged)?;
    if trailer != [&TRAILER[..], &hasher.finalize()].concat() {
        return Err(invalid("its bytes do not match the digest at its end"));
    }
    Ok(manifest)
}

fn extract(
    entry: &ListedFile,
    mut content: tar::Entry<impl Read>,
    dir: &Dir,
    into: &Path,
) -> Result<()> {
    let differs = || invalid(format!("{} differs from its manifest", entry.path.display()));
    if content.size() != entry.size {
        return Err(differs());
    }
    let mut file = Digesting::new(dir.create_file(&entry.path, 0o600).store("write in", into)?);
    let mut buffer = [0; 32 << 10];
    while let read @ 1.. = content.read(&mut buffer).map_err(damaged)? {
        file.write_all(&buffer[..read]).store("write in", into)?;
    }
    if entry.sha256 != Some(text::hex(&file.hasher.finalize())) {
        return Err(differs());
    }
    Ok(())
}
