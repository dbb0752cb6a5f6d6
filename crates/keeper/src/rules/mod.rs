//! A run's rules, and the pure decisions about them. The broker acts on these decisions and
//! `explain` prints them, so the two cannot disagree.

mod claimed;
pub mod hosts;
mod paths;
mod prefix;
mod watched;

pub use paths::{Grant, Permit, Region, Rules, Substitute, TERMINALS};
pub use prefix::{covers, covers_in_any_case};
pub use watched::Watched;
