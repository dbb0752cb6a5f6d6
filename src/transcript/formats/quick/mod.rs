//! Ways through a line of JSON for a reader that wants no text. Long strings hold most of a
//! transcript's bytes and serde stops at each escape in them, so they are checked here in bulk.
//! Nothing here reports damage: what is unusual is left to serde, with the whole line.

mod abridge;
mod strings;
#[cfg(test)]
mod tests;
mod walk;

pub use strings::Scanned;
pub use walk::Walk;
