//! A file's extended attributes, its ACL among them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use rustix::fs::{XattrFlags, getxattr, listxattr, listxattr_query, removexattr, setxattr};
use rustix::io::Errno;
use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::files::MAX_ATTRIBUTE;

/// Names and values, in base64.
pub type Attributes = BTreeMap<String, String>;

/// Only a privileged process can set the others, and the kernel labels a new file itself.
const KEPT: [&[u8]; 3] = [b"user.", b"system.posix_acl_", b"security.capability"];

pub fn read(file: &File) -> io::Result<Attributes> {
    let (path, mut attributes) = (proc_path(file), Attributes::new());
    if matches!(listxattr_query(&path), Ok(0) | Err(Errno::OPNOTSUPP)) {
        return Ok(attributes);
    }
    let (mut names, mut value) = (vec![0u8; MAX_ATTRIBUTE], vec![0u8; MAX_ATTRIBUTE]);
    let length = listxattr(&path, &mut names[..])?;
    for name in names[..length].split(|&byte| byte == 0) {
        if KEPT.iter().any(|start| name.starts_with(start)) {
            let length = getxattr(&path, name, &mut value[..])?;
            attributes.insert(BASE64.encode(name), BASE64.encode(&value[..length]));
        }
    }
    Ok(attributes)
}

/// Gives the file these and no others.
pub fn set(file: &File, wanted: &Attributes) -> io::Result<()> {
    let (path, present) = (proc_path(file), read(file)?);
    let decode = |text: &String| BASE64.decode(text).map_err(io::Error::other);
    for name in present.keys().filter(|name| !wanted.contains_key(*name)) {
        removexattr(&path, decode(name)?)?;
    }
    for (name, value) in wanted.iter().filter(|(name, value)| present.get(*name) != Some(value)) {
        let name = decode(name)?;
        match setxattr(&path, &name[..], &decode(value)?, XattrFlags::empty()) {
            // Only root can give capabilities, as only root can give a file away.
            Err(Errno::PERM) if name.starts_with(b"security.") => {}
            set => set?,
        }
    }
    Ok(())
}
