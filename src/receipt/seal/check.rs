//! Compares an ended run's files with its seal, and names what differs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::chain::Chain;
use super::report::{Fault, Form, RunReport, Signature};
use super::ssh::{Keygen, PublicKey};
use super::{AROUND, CHECKSUM, EVENTS, FileDigest, OVERFLOW, RECEIPT, SIGNATURE, Seal, files};
use crate::error::Result;
use crate::files::dir::Dir;
use crate::session::id::SessionId;
use crate::session::stored::VERSION;
use crate::text;

/// Several times what the longest seal takes.
const MAX_SEAL: usize = 4 << 20;
const MAX_SIGNATURE: u64 = 64 << 10;

/// What is known of each file that the run had: the digest of its original, and what is here of it.
pub type Originals = BTreeMap<PathBuf, (String, Form)>;

pub struct Check<'a> {
    pub dir: &'a Dir,
    pub originals: &'a Originals,
    pub report: &'a mut RunReport,
}

#[derive(Deserialize)]
struct Claims<'a> {
    #[serde(borrow)]
    version: Option<&'a RawValue>,
    session: Option<String>,
    run: Option<u32>,
    #[serde(borrow)]
    seal: Option<&'a RawValue>,
}

impl Check<'_> {
    /// `previous` is the digest of the receipt before, and `signers` an allowed-signers file's text.
    pub fn run(
        &mut self,
        session: &SessionId,
        previous: Option<&str>,
        signers: Option<&str>,
    ) -> Result<()> {
        let Ok(receipt) = self.read(RECEIPT, u64::MAX) else {
            self.report.fault(Fault::Missing, RECEIPT, "is gone");
            return Ok(());
        };
        let seal = self.seal(&receipt, session);
        self.checksum(seal.is_some());
        if let Some(seal) = &seal {
            self.report.recovered = seal.recovered;
            self.report.not_sealed.clone_from(&seal.not_sealed);
            if seal.replaces_receipt {
                self.report.fault(Fault::Replaced, RECEIPT, "was made anew: the first was removed");
            }
            if seal.previous_receipt.as_deref() != previous {
                let what = "does not follow from the receipt of the run before";
                self.report.fault(Fault::PreviousRunChanged, RECEIPT, what);
            }
            self.files(seal);
            self.chain(seal);
        }
        self.signature(&receipt, seal.and_then(|seal| seal.signer), signers)
    }

    fn read(&self, name: &str, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.dir.open_file(name.as_ref())?.take(limit).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn digest(&self, name: &str) -> Option<&str> {
        self.originals.get(Path::new(name)).map(|(sha256, _)| sha256.as_str())
    }

    fn is_original(&self, name: &str) -> bool {
        matches!(self.originals.get(Path::new(name)), Some((_, Form::Original)))
    }

    fn seal(&mut self, receipt: &[u8], session: &SessionId) -> Option<Seal> {
        let mut refuse = |fault, what: &str| {
            self.report.fault(fault, RECEIPT, what);
            None
        };
        let Ok(claims) = serde_json::from_slice::<Claims>(receipt) else {
            return refuse(Fault::Changed, "is no receipt");
        };
        if claims.version.is_some_and(|version| version.get() != VERSION.to_string()) {
            return refuse(Fault::UnsupportedVersion, "needs the newer stockade that wrote it");
        } else if claims.session.as_deref() != Some(session.as_str())
            || claims.run != Some(self.report.run)
        {
            self.report.fault(Fault::Replaced, RECEIPT, "is another run's");
            return None;
        }
        let Some(seal) = claims.seal.map(RawValue::get) else {
            self.report.fault(Fault::Unsealed, RECEIPT, "has no seal, so nothing can be checked");
            return None;
        };
        if seal.len() <= MAX_SEAL
            && let Ok(seal) = serde_json::from_str(seal)
        {
            return Some(seal);
        }
        self.report.fault(Fault::Changed, RECEIPT, "has a damaged seal");
        None
    }

    fn checksum(&mut self, is_sealed: bool) {
        let expected = super::checksum(self.digest(RECEIPT).unwrap_or(""), self.digest(SIGNATURE));
        match self.digest(CHECKSUM) {
            None if is_sealed => self.report.fault(Fault::Missing, CHECKSUM, "is gone"),
            Some(found) if found != text::sha256(expected) => {
                let what = format!("or its signature does not agree with {CHECKSUM}");
                self.report.fault(Fault::Changed, RECEIPT, what)
            }
            _ => {}
        }
    }

    fn files(&mut self, seal: &Seal) {
        let originals = self.originals;
        let mut unclaimed: BTreeSet<&Path> = originals.keys().map(PathBuf::as_path).collect();
        let mut compare = |report: &mut RunReport, FileDigest { path, sha256 }: &FileDigest| {
            let withheld = || {
                let found = originals.get_key_value(&super::withheld_name(sha256));
                found.filter(|(_, (_, form))| *form == Form::LeftOut)
            };
            let Some((name, (found, _))) = originals.get_key_value(path).or_else(withheld) else {
                return report.fault(Fault::Missing, path, "is gone");
            };
            unclaimed.remove(name.as_path());
            if found != sha256 {
                report.fault(Fault::Changed, path, "has changed");
            }
        };
        for file in &seal.files {
            compare(self.report, file);
        }
        if seal.files_omitted > 0 {
            let listed = self.dir.open_file(OVERFLOW.as_ref()).and_then(|file| {
                let mut list = BufReader::new(file);
                while let Some(file) = files::next_line(&mut list)? {
                    compare(self.report, &file);
                }
                Ok(())
            });
            if let Err(error) = listed {
                // Every file that it lists would now seem to have been added.
                return self.report.fault(
                    Fault::Unreadable,
                    OVERFLOW,
                    format!("is unreadable: {error}"),
                );
            }
        }
        for path in unclaimed.into_iter().filter(|path| !super::is_among(&AROUND, path)) {
            self.report.fault(Fault::Added, path, "is not in the seal");
        }
    }

    fn chain(&mut self, seal: &Seal) {
        if !self.is_original(EVENTS) {
            return;
        }
        let what = match self.dir.open_file(EVENTS.as_ref()).and_then(Chain::follow) {
            Ok((chain, None)) if chain.head() == seal.events_head => return,
            Ok((_, None)) => "does not end as the receipt says".into(),
            Ok((_, Some(line))) => format!("breaks its chain at line {line}"),
            Err(error) => format!("is unreadable: {error}"),
        };
        self.report.fault(Fault::ChainBroken, EVENTS, what);
    }

    fn signature(
        &mut self,
        receipt: &[u8],
        stated: Option<String>,
        signers: Option<&str>,
    ) -> Result<()> {
        let Ok(signature) = self.read(SIGNATURE, MAX_SIGNATURE) else {
            if stated.is_some() {
                self.report.fault(Fault::Missing, SIGNATURE, "is gone");
            } else if signers.is_some() {
                self.report.fault(Fault::Unsigned, RECEIPT, "is not signed");
            }
            return Ok(());
        };
        if !self.is_original(RECEIPT) {
            if signers.is_some() {
                let what = "was changed by redaction, so its signature cannot be checked";
                self.report.fault(Fault::Unsigned, RECEIPT, what);
            }
            return Ok(());
        }
        if signers.is_some() && self.digest(OVERFLOW).is_some() && !self.is_original(OVERFLOW) {
            let what = "was changed by redaction, so nothing that it lists is signed";
            self.report.fault(Fault::Unsigned, OVERFLOW, what);
        }
        let (keygen, signature) = (Keygen::find()?, String::from_utf8_lossy(&signature));
        let key = PublicKey::of(&signature).map(|key| key.fingerprint());
        let key = key.filter(|key| stated.as_ref().is_none_or(|stated| stated == key));
        let key =
            key.ok_or_else(|| io::Error::other("it is not by the key that the receipt names"));
        let key = match key.and_then(|key| keygen.check(&signature, receipt).map(|()| key)) {
            Ok(key) => key,
            Err(error) => {
                self.report.fault(
                    Fault::BadSignature,
                    SIGNATURE,
                    format!("does not hold: {error}"),
                );
                return Ok(());
            }
        };
        let principal =
            signers.and_then(|signers| keygen.principal(signers, &signature, receipt).ok());
        if signers.is_some() && principal.is_none() {
            let what = format!("is by {key}, which the signers file does not allow");
            self.report.fault(Fault::UntrustedSigner, SIGNATURE, what);
        }
        self.report.signature = Some(Signature { key, principal });
        Ok(())
    }
}
