//! A bundle unpacks to just what its manifest lists, inside its directory and within the limit.
//! Input: `tar`, then an archive; or `manifest`, then one whose entries hold their `content`.
//! Checksums and digests are put right here, since no mutation would get past them.

use std::fs;
use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::bundle::archive;
use crate::bundle::verify::{self, Unpacked};
use crate::files::dir::Dir;
use crate::text;

const LIMIT: u64 = 1 << 16;

pub fn check(data: &[u8]) {
    let tar = match super::heading(data) {
        Some(("tar", tar)) => with_checksums(tar.to_vec()),
        Some(("manifest", lines)) => tar_of(lines),
        _ => return,
    };
    let mut bundle = zstd::bulk::compress(&tar, -5).expect("a frame");
    let digest = Sha256::digest(&bundle);
    bundle.extend([&archive::TRAILER[..], &digest].concat());

    let (root, inside) = (tempfile::tempdir().expect("a directory"), Path::new("a/b"));
    let into = root.path().join(inside);
    fs::create_dir_all(&into).expect("a directory");
    let manifest = archive::unpack(&bundle[..], &into, LIMIT);
    let (mut found, mut size) = (Vec::new(), 0);
    Dir::open(root.path()).expect("a directory").walk_all("".as_ref(), &mut |path, _| {
        let file = root.path().join(&path);
        assert!((path.starts_with(inside) || inside.starts_with(&path)) && !file.is_symlink());
        if let Ok(content) = fs::read(&file) {
            size += content.len() as u64;
            found.push((path, Some(sha256(&content))));
        }
    });
    assert!(size <= LIMIT);
    let Ok(manifest) = manifest else { return };
    found.sort();
    // The walk goes only as deep as a capture does.
    let listed = manifest.held().map(|it| (inside.join(&it.path), it.sha256.clone()));
    let listed: Vec<_> = listed.collect();
    assert!(found.iter().all(|file| listed.contains(file)));
    assert!(listed.iter().all(|(path, _)| root.path().join(path).is_file()));
    if let Ok(unpacked) = Unpacked::read(&bundle[..], root.path(), LIMIT) {
        verify::session(&unpacked.session, &verify::Demand::default()).expect("a report");
    }
}

fn sha256(content: &[u8]) -> String {
    text::hex(&Sha256::digest(content))
}

fn with_checksums(mut tar: Vec<u8>) -> Vec<u8> {
    for block in tar.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

fn tar_of(lines: &[u8]) -> Vec<u8> {
    let (mut manifest, mut files) = (String::new(), Vec::new());
    for mut entry in
        serde_json::Deserializer::from_slice(lines).into_iter::<Value>().map_while(Result::ok)
    {
        if let Some(Value::String(content)) =
            entry.as_object_mut().and_then(|it| it.remove("content"))
        {
            entry["size"] = content.len().into();
            entry["sha256"] = sha256(content.as_bytes()).into();
            if entry["original_sha256"] == "" {
                entry["original_sha256"] = entry["sha256"].clone();
            }
            files.push((entry["path"].as_str().unwrap_or_default().to_owned(), content));
        }
        manifest += &format!("{entry}\n");
    }
    files.sort_by(|a, b| Path::new(&a.0).cmp(Path::new(&b.0)));
    let mut tar = tar::Builder::new(Vec::new());
    for (name, content) in [("manifest.jsonl".into(), manifest)].into_iter().chain(files) {
        // As a long name, which the builder does not check.
        for (kind, data) in [(b'L', name), (b'0', content)] {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(tar::EntryType::new(kind));
            header.set_size(data.len() as u64);
            header.set_cksum();
            tar.append(&header, data.as_bytes()).expect("an archive in memory");
        }
    }
    tar.into_inner().expect("an archive in memory")
}
