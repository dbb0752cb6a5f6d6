//! What the keeper writes down: the journal, and its notices of what is about to change.

pub mod denials;
pub mod entry;
pub mod journal;
pub(crate) mod originals;
pub(crate) mod questions;
pub mod scratch;
