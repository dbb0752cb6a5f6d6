//! Gives back the space of the spares that the run has removed. Landlock's rule holds such a file
//! until the run ends, and with it all its content.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::files::is_only_opening;

/// Nothing announces that the last mapping of a file is gone.
const INTERVAL: Duration = Duration::from_millis(500);

/// Its thread starts with the first file, and ends when this is dropped.
#[derive(Default)]
pub struct Reclaimer(Option<Sender<OwnedFd>>);

impl Reclaimer {
    /// If this fails, the space comes back when the run ends.
    pub fn watch(&mut self, file: OwnedFd) {
        let sender = self.0.get_or_insert_with(|| {
            let (sender, receiver) = mpsc::channel();
            let _ = std::thread::Builder::new().spawn(move || reclaim(&receiver));
            sender
        });
        let _ = sender.send(file);
    }
}

fn reclaim(new_files: &Receiver<OwnedFd>) {
    let mut files = Vec::new();
    loop {
        match new_files.recv_timeout(INTERVAL) {
            Ok(file) => files.push(file),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        files.retain(|file| matches!(empty_if_unused(file), Ok(false)));
    }
}

/// Returns whether the file is now empty for good.
fn empty_if_unused(file: &OwnedFd) -> io::Result<bool> {
    let path = proc_path(file);
    if path.metadata()?.nlink() > 0 || !is_only_opening(&File::open(&path)?) {
        return Ok(false);
    }
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    File::options().write(true).open(&path)?.set_len(0)?;
    Ok(true)
}
