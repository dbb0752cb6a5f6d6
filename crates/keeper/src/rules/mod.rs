//! A run's rules, and the pure decisions about them. The broker acts on these decisions and
//! `explain` prints them, so the two cannot disagree.

pub mod hosts;
mod paths;

pub use paths::{Grant, Permit, Region, Rules, TERMINALS, covers, covers_in_any_case};
