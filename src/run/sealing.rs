//! The last step of a run: its receipt is sealed, signed if that was asked for, and stored.

use super::signing::Signer;
use crate::error::{Code, Context, Error, Result};
use crate::files::dir::remove_tree;
use crate::receipt::seal::{self, Seal};
use crate::receipt::{Receipt, spare};
use crate::redact::Redactor;
use crate::session::{RunDir, Session, stored};

/// Who closes the run.
#[derive(Clone, Copy)]
pub enum Closer<'a> {
    Supervisor(Option<&'a Signer>),
    /// Whoever looks next. It signs nothing, since nobody has watched over the files.
    Recovery {
        replaces_receipt: bool,
    },
}

/// A receipt in its final bytes.
#[derive(Clone, Default)]
pub struct Sealed {
    pub text: String,
    pub signature: Option<String>,
    /// Set if it could not be stored with its session, or the caller's copy could not be signed.
    pub unstored: Option<Error>,
}

impl Sealed {
    /// Turns it into the caller's copy. That has the stored receipt's bytes unless they hold a
    /// secret, and otherwise says that it is redacted and has a signature of its own.
    pub fn redact(&mut self, receipt: &Receipt, redactor: &Redactor, signer: Option<&Signer>) {
        if redactor.record(&self.text) == self.text.as_str() {
            return;
        }
        let was_signed = self.signature.take().is_some();
        self.text.clear();
        let mut copy = || {
            let marked = text_of(&Receipt { redacted: true, ..receipt.clone() })?;
            self.text = redactor.record(&marked).into_owned();
            if was_signed && let Some(signer) = signer {
                self.signature = Some(signer.sign(&self.text)?);
            }
            Ok(())
        };
        if let Err(error) = copy() {
            self.unstored.get_or_insert(error);
        }
    }
}

/// A signature that cannot be made becomes the receipt's `error`. `head` is the event log's.
pub fn store(
    receipt: &mut Receipt,
    head: Option<String>,
    session: &Session,
    closer: Closer,
) -> Sealed {
    let run = session.run(receipt.run);
    match Seal::of(session, &run, head) {
        Ok(mut seal) => {
            if let Closer::Recovery { replaces_receipt } = closer {
                seal.recovered = true;
                seal.replaces_receipt = replaces_receipt;
            }
            receipt.seal = Some(seal);
        }
        Err(error) => receipt.warnings.push(format!("the run cannot be sealed: {error}")),
    }
    let mut sealed = Sealed::default();
    if let Closer::Supervisor(Some(signer)) = closer {
        match sign(receipt, signer) {
            Ok(signature) => sealed.signature = Some(signature),
            Err(error) if receipt.error.is_some() => receipt.warnings.push(error.to_string()),
            Err(error) => receipt.error = Some(error),
        }
    }
    sealed.unstored = write(receipt, &run, &mut sealed).err();
    if sealed.unstored.is_none()
        && let Err(error) = spare::keep(session, &run, receipt)
    {
        tracing::warn!(error = error.message, "the run's files have no spares");
    }
    sealed
}

/// Leaves the text in `sealed` even if it cannot be stored, for the caller's own copy.
fn write(receipt: &Receipt, run: &RunDir, sealed: &mut Sealed) -> Result<()> {
    sealed.text = text_of(receipt)?;
    seal::accompany(run, &sealed.text, sealed.signature.as_deref()).store("write in", &run.path)?;
    stored::write_text(&run.receipt(), &sealed.text)?;
    let _ = std::fs::remove_file(run.started());
    let _ = remove_tree(&run.stores_before());
    Ok(())
}

fn text_of(receipt: &Receipt) -> Result<String> {
    stored::to_json(&stored::stamp(receipt)).step("write the receipt")
}

/// The receipt names its signer only if it has one, so that a removed signature is missed.
fn sign(receipt: &mut Receipt, signer: &Signer) -> Result<String> {
    let mut named = receipt.clone();
    let unsealed = || Code::SigningFailed.error("there is no seal to sign", "See the warnings.");
    named.seal.as_mut().ok_or_else(unsealed)?.signer = Some(signer.fingerprint());
    let signature = signer.sign(&text_of(&named)?)?;
    *receipt = named;
    Ok(signature)
}
