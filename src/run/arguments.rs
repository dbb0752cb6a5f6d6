//! Takes keys out of the supervisor's own command line.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use stockade_keeper::sys::process::ArgumentArea;

/// Overwrites these byte strings in this process's arguments, which every process can read.
pub fn blank_arguments<'a>(secrets: impl Iterator<Item = &'a [u8]>) -> io::Result<()> {
    let arguments = std::fs::read("/proc/self/cmdline")?;
    for secret in secrets.filter(|secret| !secret.is_empty()) {
        for offset in memchr::memmem::find_iter(&arguments, secret) {
            let start = ArgumentArea::find()?.arguments.start;
            let memory = File::options().write(true).open("/proc/self/mem")?;
            memory.write_all_at(&vec![b'*'; secret.len()], (start + offset) as u64)?;
        }
    }
    Ok(())
}
