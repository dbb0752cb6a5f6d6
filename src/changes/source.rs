//! Content that is to be digested or copied, wherever it lies. A hole is neither read nor written.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::copy_file_range;
use nix::unistd::{Whence, lseek};
use sha2::{Digest, Sha256};

use crate::files::ranges;
use crate::text;

/// A longer file's digest leaves out its zeros, since one `truncate` can make a terabyte of them.
const MAX_PLAIN_DIGEST: u64 = 64 << 20;
const WITHOUT_ZEROS: &str = "without-zeros:";
/// Every file system's holes start and end at a multiple of this.
const SECTOR: usize = 512;
static ZEROS: [u8; 64 << 10] = [0; _];

pub struct Source {
    backing: Backing,
    pub length: u64,
    /// The parts that are not holes, in order.
    pub data: Vec<Range<u64>>,
}

enum Backing {
    /// Each part lies at its own offset.
    Memory(Vec<u8>),
    File(File),
    /// The parts lie end to end, from this offset.
    Packed(File, u64),
}

impl Source {
    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        let length = bytes.len() as u64;
        Self { backing: Backing::Memory(bytes), length, data: whole(length) }
    }

    pub fn of_file(file: File, length: u64) -> io::Result<Self> {
        let (mut data, mut end) = (Vec::new(), 0);
        if ranges::data_end(&file, length) == length {
            (data, end) = (whole(length), length);
        }
        while end < length {
            let start = match lseek(&file, end as i64, Whence::SeekData) {
                Err(Errno::ENXIO) => break,
                start => start?,
            };
            end = lseek(&file, start, Whence::SeekHole)? as u64;
            data.push(length.min(start as u64)..length.min(end));
        }
        Ok(Self { backing: Backing::File(file), length, data })
    }

    /// What [`Self::pack_into`] wrote. `data` is `None` if there were no holes.
    pub fn packed(file: File, offset: u64, length: u64, data: Option<Vec<Range<u64>>>) -> Self {
        let data = data.unwrap_or_else(|| whole(length));
        Self { backing: Backing::Packed(file, offset), length, data }
    }

    /// The same in memory, so that a digest and a copy agree whatever is written meanwhile.
    pub fn load(self) -> io::Result<Self> {
        Ok(Self { backing: Backing::Memory(self.bytes()?), ..self })
    }

    pub fn loaded(&self) -> Option<&[u8]> {
        if let Backing::Memory(bytes) = &self.backing { Some(bytes) } else { None }
    }

    pub fn bytes(&self) -> io::Result<Vec<u8>> {
        let file = match &self.backing {
            Backing::Memory(bytes) => return Ok(bytes.clone()),
            Backing::File(file) | Backing::Packed(file, _) => file,
        };
        let mut bytes = vec![0; self.length as usize];
        for (part, offset) in self.parts() {
            let place = bytes.get_mut(part.start as usize..part.end as usize);
            match file.read_exact_at(place.ok_or(ErrorKind::InvalidData)?, offset) {
                // The file has shrunk, which its digest will show.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                read => read?,
            }
        }
        Ok(bytes)
    }

    /// The room that a copy takes.
    pub fn size(&self) -> u64 {
        self.data.iter().map(|part| part.end.saturating_sub(part.start)).sum()
    }

    /// Each part, with the offset at which its backing has it.
    fn parts(&self) -> impl Iterator<Item = (&Range<u64>, u64)> {
        let mut packed = 0;
        self.data.iter().map(move |part| {
            let Backing::Packed(_, start) = self.backing else { return (part, part.start) };
            let offset = start + packed;
            packed += part.end - part.start;
            (part, offset)
        })
    }

    fn each_chunk(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        for (part, offset) in self.parts() {
            match &self.backing {
                Backing::Memory(bytes) => {
                    visit(part.start, &bytes[part.start as usize..part.end as usize])?;
                }
                Backing::File(file) | Backing::Packed(file, _) => {
                    let stored = offset..offset + (part.end - part.start);
                    ranges::chunks(file, stored, |at, chunk| {
                        visit(part.start + (at - offset), chunk)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Of the same kind as the digest that it is to be compared with, if there is one.
    pub fn digest(&self, like: Option<&str>) -> io::Result<String> {
        let skips_zeros =
            like.map_or(self.length > MAX_PLAIN_DIGEST, |like| like.starts_with(WITHOUT_ZEROS));
        let (mut hasher, mut end) = (Sha256::new(), 0);
        let mut add = |at: u64, bytes: &[u8]| {
            if skips_zeros {
                hasher.update(at.to_le_bytes());
            }
            while !skips_zeros && end < at {
                let count = (at - end).min(ZEROS.len() as u64);
                hasher.update(&ZEROS[..count as usize]);
                end += count;
            }
            hasher.update(bytes);
            end = at + bytes.len() as u64;
        };
        self.each_chunk(|at, chunk| {
            if !skips_zeros {
                add(at, chunk);
                return Ok(());
            }
            for (at, sector) in (at..).step_by(SECTOR).zip(chunk.chunks(SECTOR)) {
                if *sector != ZEROS[..sector.len()] {
                    add(at, sector);
                }
            }
            Ok(())
        })?;
        add(self.length, &[]);
        Ok(format!(
            "{}{}",
            if skips_zeros { WITHOUT_ZEROS } else { "" },
            text::hex(&hasher.finalize())
        ))
    }

    /// Gives an empty file this content.
    pub fn write_to(&self, file: &File) -> io::Result<()> {
        for (part, offset) in self.parts() {
            self.copy(offset, part.end - part.start, file, part.start)?;
        }
        file.set_len(self.length)
    }

    /// Writes the parts end to end.
    pub fn pack_into(&self, file: &File, mut at: u64) -> io::Result<()> {
        for (part, offset) in self.parts() {
            self.copy(offset, part.end - part.start, file, at)?;
            at += part.end - part.start;
        }
        Ok(())
    }

    /// The copy is a reflink where the file system has them. It is short if the file has shrunk.
    fn copy(&self, offset: u64, length: u64, to: &File, at: u64) -> io::Result<()> {
        let from = match &self.backing {
            Backing::Memory(bytes) => {
                return to.write_all_at(&bytes[offset as usize..][..length as usize], at);
            }
            Backing::File(file) | Backing::Packed(file, _) => file,
        };
        let (mut read, mut written, end) = (offset as i64, at as i64, (offset + length) as i64);
        while read < end {
            let left = (end - read) as usize;
            match copy_file_range(from, Some(&mut read), to, Some(&mut written), left) {
                Ok(0) => break,
                Ok(_) => {}
                // The kernel does not copy between file systems, nor on every one.
                Err(_) => {
                    return ranges::chunks(from, offset..offset + length, |read, chunk| {
                        to.write_all_at(chunk, at + (read - offset))
                    });
                }
            }
        }
        Ok(())
    }
}

fn whole(length: u64) -> Vec<Range<u64>> {
    std::iter::once(0..length).collect()
}
