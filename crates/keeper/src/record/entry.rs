//! The lines of the journal, as the keeper writes them. The supervisor's reader also takes the
//! lines of every earlier release.

use std::path::PathBuf;

use nix::sys::stat::FileStat;
use serde::{Deserialize, Serialize};

use crate::os_text;
pub use crate::protocol::Operation;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A path is about to change for the first time.
    Touched {
        #[serde(with = "os_text")]
        path: PathBuf,
        before: Option<Stamp>,
        /// Whether a directory is there, or else is about to be.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        is_dir: bool,
    },
    /// This inode could be written, so it may differ whatever its size and times say.
    #[serde(rename = "soiled")]
    Written(u64),
    Denied(Denial),
    DenialsOmitted(u64),
    /// A file that may not remain is about to get this name.
    Scratch(#[serde(with = "os_text")] PathBuf),
    /// The agent took that name away again.
    ScratchGone(#[serde(with = "os_text")] PathBuf),
    /// The keeper did, at the end.
    Swept(#[serde(with = "os_text")] PathBuf),
}

/// Enough of a file's status to tell later whether it has changed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub length: i64,
    pub mode: u32,
    pub modified: (i64, i64),
    pub changed: (i64, i64),
}

#[derive(Clone, Serialize)]
pub struct Denial {
    pub operation: Operation,
    #[serde(with = "os_text")]
    pub target: PathBuf,
    pub count: u64,
    pub first_at: String,
}

impl Stamp {
    pub fn of(stat: &FileStat) -> Self {
        Self {
            inode: stat.st_ino,
            length: stat.st_size,
            mode: stat.st_mode,
            modified: (stat.st_mtime, stat.st_mtime_nsec),
            changed: (stat.st_ctime, stat.st_ctime_nsec),
        }
    }

    pub fn is_dir(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }
}
