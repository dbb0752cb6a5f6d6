//! A run's saved content, up to a limit. Small pieces lie end to end in one file. A large one has a
//! file of its own, so that its room can be given back.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::fcntl::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use stockade_keeper::sys::lock;

use super::source::Source;
use crate::files::dir::entries;

const SHARED: &str = "undo/content";
const OWN_PREFIX: &str = "content-";
const MIN_OWN: u64 = 256 << 10;
const MIN_HOLE: u64 = 16 << 10;

/// Where one file's content or one link's target is saved.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Content {
    offset: u64,
    pub length: u64,
    /// The number of its own file, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<u64>,
    /// The parts that are not holes, if it has holes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<Vec<Range<u64>>>,
}

impl Content {
    fn path(&self, run: &Path) -> PathBuf {
        self.file.map_or_else(|| run.join(SHARED), |number| own_path(run, number))
    }

    pub fn open(&self, run: &Path) -> io::Result<Source> {
        Ok(Source::packed(File::open(self.path(run))?, self.offset, self.length, self.data.clone()))
    }

    /// Without a digest, only a copy that is cut short shows.
    pub fn is_intact(&self, run: &Path, digest: Option<&str>) -> bool {
        let Ok(source) = self.open(run) else { return false };
        match digest {
            Some(digest) => source.digest(Some(digest)).is_ok_and(|found| found == digest),
            None => {
                self.path(run).metadata().is_ok_and(|it| it.len() >= self.offset + source.size())
            }
        }
    }

    /// False once its room has been given to something else.
    pub fn exists(&self, run: &Path) -> bool {
        self.file.is_none() || self.path(run).exists()
    }
}

fn own_path(run: &Path, number: u64) -> PathBuf {
    run.join(format!("undo/{OWN_PREFIX}{number}"))
}

fn own_files(run: &Path) -> impl Iterator<Item = (u64, fs::DirEntry)> {
    entries(&run.join("undo")).filter_map(|entry| {
        Some((entry.file_name().to_str()?.strip_prefix(OWN_PREFIX)?.parse().ok()?, entry))
    })
}

/// Opens one of the run's files for undo, which are made when they are first needed.
pub fn create(path: &Path, appends: bool) -> io::Result<File> {
    let open = || File::options().create(true).write(true).append(appends).mode(0o600).open(path);
    open().or_else(|_| {
        let _ = DirBuilder::new().mode(0o700).create(path.parent().unwrap_or(path));
        open()
    })
}

/// Gives back the room of the pieces that are not among `needed`. A failure only wastes it.
pub fn keep_only<'a>(run: &Path, needed: impl Iterator<Item = &'a Content>) {
    let (own, mut shared): (Vec<_>, Vec<_>) = needed.partition(|content| content.file.is_some());
    let own: HashSet<_> = own.iter().filter_map(|content| content.file).collect();
    for (_, entry) in own_files(run).filter(|(number, _)| !own.contains(number)) {
        let _ = fs::remove_file(entry.path());
    }
    let Ok(file) = File::options().write(true).open(run.join(SHARED)) else { return };
    let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    let mut end = 0;
    shared.sort_by_key(|content| content.offset);
    for content in shared {
        if content.offset >= end + MIN_HOLE {
            let _ = fallocate(&file, hole, end as i64, (content.offset - end) as i64);
        }
        end = end.max(content.offset + content.length);
    }
    if file.metadata().is_ok_and(|found| found.len() > end) {
        let _ = file.set_len(end);
    }
}

/// Says whether a copy can be done without at this moment.
type IsSpare = Box<dyn Fn() -> bool + Send>;

/// How badly a copy is needed. The last two share half of the limit.
pub enum Need {
    /// The file is about to be removed or replaced.
    Irreplaceable,
    /// The file is about to be opened. While it stays unchanged, the copy gives way to others.
    IfChanged(IsSpare),
    /// The file lives on, and can be moved back.
    Moved,
    /// The run itself made this version. It gives way to others.
    MadeByRun,
}

pub struct Pack {
    run: PathBuf,
    pub limit: u64,
    room: Mutex<Room>,
}

#[derive(Default)]
struct Room {
    shared: Option<File>,
    /// Where the shared file ends.
    end: u64,
    used: u64,
    used_by_lesser: u64,
    last_number: u64,
    own: BTreeMap<u64, Own>,
    /// The pieces in the shared file that have no holes, by digest.
    known: HashMap<String, Content>,
}

struct Own {
    size: u64,
    is_lesser: bool,
    is_spare: Option<IsSpare>,
}

impl Pack {
    pub fn open(run: &Path, limit: u64) -> Self {
        let end = run.join(SHARED).metadata().map_or(0, |found| found.len());
        let mut room = Room { end, used: end, ..Room::default() };
        for (number, entry) in own_files(run) {
            room.last_number = room.last_number.max(number);
            room.used += entry.metadata().map_or(0, |found| found.len());
        }
        Self { run: run.to_owned(), limit, room: Mutex::new(room) }
    }

    /// Past the limit, the error is `StorageFull`. A piece that `is_passing` may be released soon.
    pub fn add(
        &self,
        source: &Source,
        digest: Option<&str>,
        need: Need,
        is_passing: bool,
    ) -> io::Result<Content> {
        let (size, mut room) = (source.size(), lock(&self.room));
        let data = (size < source.length).then(|| source.data.clone());
        let digest = digest.filter(|_| data.is_none());
        if let Some(known) = digest.and_then(|digest| room.known.get(digest)) {
            return Ok(known.clone());
        }
        let is_lesser = matches!(need, Need::Moved | Need::MadeByRun);
        self.reserve(&mut room, size, is_lesser)?;
        let mut content = Content { offset: 0, length: source.length, file: None, data };

        if size < MIN_OWN && !is_passing {
            content.offset = room.end;
            self.append(&mut room, source).inspect_err(|_| room.free(size, is_lesser))?;
            room.known.extend(digest.map(|digest| (digest.to_owned(), content.clone())));
            return Ok(content);
        }
        room.last_number += 1;
        let number = room.last_number;
        content.file = Some(number);
        room.own.insert(number, Own { size, is_lesser, is_spare: None });
        // Other copies go on meanwhile.
        drop(room);
        let copied = create(&content.path(&self.run), false)
            .and_then(|file| source.pack_into(&file, 0).and_then(|()| file.set_len(size)));
        copied.inspect_err(|_| self.release(&content))?;
        self.set_need(&content, need);
        Ok(content)
    }

    pub fn set_need(&self, content: &Content, need: Need) {
        let mut room = lock(&self.room);
        if let Some(own) = content.file.and_then(|number| room.own.get_mut(&number)) {
            own.is_spare = match need {
                Need::Irreplaceable | Need::Moved => None,
                Need::IfChanged(is_spare) => Some(is_spare),
                Need::MadeByRun => Some(Box::new(|| true)),
            };
        }
    }

    pub fn release(&self, content: &Content) {
        if let Some(number) = content.file {
            self.remove(&mut lock(&self.room), number);
        }
    }

    fn remove(&self, room: &mut Room, number: u64) {
        if let Some(Own { size, is_lesser, .. }) = room.own.remove(&number) {
            let _ = fs::remove_file(own_path(&self.run, number));
            room.free(size, is_lesser);
        }
    }

    fn reserve(&self, room: &mut Room, size: u64, is_lesser: bool) -> io::Result<()> {
        let lacks_room = |used: u64, limit| size > 0 && used.saturating_add(size) > limit;
        if !is_lesser && lacks_room(room.used, self.limit) {
            let is_spare = |(_, own): &(_, &Own)| own.is_spare.as_ref().is_some_and(|it| it());
            let spare = room.own.iter().filter(is_spare);
            let mut spare: Vec<_> = spare.map(|(number, own)| (own.size, *number)).collect();
            spare.sort_unstable();
            let freeable: u64 = spare.iter().map(|(size, _)| size).sum();
            let is_enough = !lacks_room(room.used - freeable, self.limit);
            while is_enough
                && lacks_room(room.used, self.limit)
                && let Some((_, number)) = spare.pop()
            {
                self.remove(room, number);
            }
        }
        if lacks_room(room.used, self.limit)
            || is_lesser && lacks_room(room.used_by_lesser, self.limit / 2)
        {
            return Err(ErrorKind::StorageFull.into());
        }
        room.used += size;
        room.used_by_lesser += if is_lesser { size } else { 0 };
        Ok(())
    }

    fn append(&self, room: &mut Room, source: &Source) -> io::Result<()> {
        let file = match &mut room.shared {
            Some(file) => file,
            unopened => unopened.insert(create(&self.run.join(SHARED), false)?),
        };
        // On a full disk, the receipt needs the room that a part would take.
        source.pack_into(file, room.end).inspect_err(|_| _ = file.set_len(room.end))?;
        room.end += source.size();
        Ok(())
    }
}

impl Room {
    fn free(&mut self, size: u64, is_lesser: bool) {
        self.used -= size;
        self.used_by_lesser -= if is_lesser { size } else { 0 };
    }
}
