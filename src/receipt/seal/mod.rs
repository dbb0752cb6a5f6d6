//! The digests that tie a run's files to its receipt, and the receipt to a checksum beside it.
//! `docs/verify.md` says what they prove.

pub mod chain;
pub mod check;
pub mod files;
pub mod report;
pub mod ssh;

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::files::dir::Dir;
use crate::files::ranges;
use crate::os_text;
use crate::session::{RunDir, Session, stored};
use crate::text;

pub const RECEIPT: &str = "receipt.json";
pub const EVENTS: &str = "events.jsonl";
/// The receipt's digest and its signature's, as `sha256sum` writes them.
pub const CHECKSUM: &str = "receipt.sha256";
pub const SIGNATURE: &str = "receipt.json.sig";
/// The digests that the receipt has no room for. The receipt holds this file's.
pub const OVERFLOW: &str = "digests.jsonl";
/// What cannot be in the seal, since it is made from it.
const AROUND: [&str; 3] = [RECEIPT, CHECKSUM, SIGNATURE];
/// The agent holds these open, and so decides their size and mode.
const STREAMS: [&str; 2] = ["stdout", "stderr"];
const MAX_LISTED: usize = 100;
const MAX_LISTED_NAME: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Seal {
    /// The head of the event log's hash chain, which is the SHA-256 of the whole log.
    pub events_head: String,
    /// The SHA-256 of the receipt of the run before.
    pub previous_receipt: Option<String>,
    pub files: Vec<FileDigest>,
    /// How many more are in `digests.jsonl`.
    pub files_omitted: u64,
    /// The streams that could not be digested.
    pub not_sealed: Vec<String>,
    /// It was made when the run was next looked at, since its supervisor was killed.
    pub recovered: bool,
    /// The run had ended before, and that receipt is gone.
    pub replaces_receipt: bool,
    /// The fingerprint of the key that signs the receipt.
    pub signer: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileDigest {
    /// Relative to the run's directory.
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub path: PathBuf,
    pub sha256: String,
}

fn is_among(names: &[&str], path: &Path) -> bool {
    names.iter().any(|name| path == Path::new(name))
}

impl Seal {
    /// The digests that are in `digests.jsonl`.
    pub fn omitted_files(&self, run: &RunDir) -> io::Result<Vec<FileDigest>> {
        if self.files_omitted == 0 {
            return Ok(Vec::new());
        }
        let mut list = BufReader::new(File::open(run.path.join(OVERFLOW))?);
        std::iter::from_fn(|| files::next_line(&mut list).transpose()).collect()
    }

    /// Digests a run that is over. `head` is the log's as it was written, if it was written whole.
    pub fn of(session: &Session, run: &RunDir, head: Option<String>) -> io::Result<Self> {
        let (dir, mut seal, mut overflow) = (Dir::open(&run.path)?, Self::default(), Vec::new());
        // A supervisor that was killed while it sealed may have left these.
        dir.remove(OVERFLOW.as_ref())?;
        dir.remove(SIGNATURE.as_ref())?;
        for path in files::list(&dir)?.into_iter().filter(|path| !is_among(&AROUND, path)) {
            let file = dir.open_file(&path);
            if is_among(&STREAMS, &path) && !file.as_ref().is_ok_and(is_dense) {
                seal.not_sealed.push(path.display().to_string());
                continue;
            }
            let is_log = path == Path::new(EVENTS);
            let sha256 = match &head {
                Some(head) if is_log => head.clone(),
                _ => files::digest(&file?)?,
            };
            if is_log {
                seal.events_head.clone_from(&sha256);
            }
            let fits = seal.files.len() < MAX_LISTED && path.as_os_str().len() <= MAX_LISTED_NAME;
            let list = if fits { &mut seal.files } else { &mut overflow };
            list.push(FileDigest { path, sha256 });
        }
        if !overflow.is_empty() {
            let mut file = BufWriter::new(dir.create_file(OVERFLOW.as_ref(), 0o600)?);
            for digest in &overflow {
                file.write_all(stored::to_line(digest)?.as_bytes())?;
            }
            let sha256 = files::digest(&file.into_inner()?)?;
            seal.files.push(FileDigest { path: OVERFLOW.into(), sha256 });
            seal.files_omitted = overflow.len() as u64;
        }
        if run.number > 1
            && let Ok(previous) = fs::read(session.run(run.number - 1).receipt())
        {
            seal.previous_receipt = Some(text::sha256(previous));
        }
        Ok(seal)
    }
}

/// One `truncate` can make a terabyte of holes, whose digest would hold the receipt back for long.
fn is_dense(file: &File) -> bool {
    file.metadata().is_ok_and(|found| ranges::data_end(file, found.len()) == found.len())
}

/// What a bundle calls a file whose own name holds a secret.
pub fn withheld_name(sha256: &str) -> PathBuf {
    Path::new("withheld").join(sha256)
}

/// The content of the checksum file, from the digests of the receipt and its signature.
pub fn checksum(receipt: &str, signature: Option<&str>) -> String {
    let signature = signature.map(|sha256| format!("{sha256}  {SIGNATURE}\n"));
    format!("{receipt}  {RECEIPT}\n{}", signature.unwrap_or_default())
}

/// Writes what lies beside a receipt. The receipt comes after, since it marks the run as ended.
pub fn accompany(run: &RunDir, receipt: &str, signature: Option<&str>) -> io::Result<()> {
    let dir = Dir::open(&run.path)?;
    let write =
        |name: &str, text: &str| dir.create_file(name.as_ref(), 0o600)?.write_all(text.as_bytes());
    if let Some(signature) = signature {
        write(SIGNATURE, signature)?;
    }
    let signature = signature.map(text::sha256);
    write(CHECKSUM, &checksum(&text::sha256(receipt), signature.as_deref()))
}
