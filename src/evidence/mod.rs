//! Evidence: copying a CLI's native store out of the agent's reach, reading it into one event
//! model, and adding it up for the receipt. Everything read here is hostile input.

pub mod capture;
mod copies;
mod database;
pub mod event;
pub mod formats;
pub mod journal;
pub mod ledger;
mod lines;
pub mod log;
pub mod meter;
pub mod prices;
pub mod ranges;
pub mod receipt;
pub mod redact;
pub mod seal;
mod seen;
pub mod survey;
pub mod tally;
pub mod undo;
pub mod usage;
pub mod watch;
