//! What the keeper writes down: the journal, and the originals of the files that the run changes.

pub mod denials;
pub mod entry;
pub mod journal;
pub(crate) mod originals;
mod pack;
pub(crate) mod questions;
pub mod scratch;
