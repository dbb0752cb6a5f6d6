//! Transcripts: copying a CLI's native store out of the agent's reach, reading it into one event
//! model, and adding it up for the receipt. Everything read here is hostile input.

pub mod capture;
mod copies;
mod database;
mod deferred_close;
pub mod event;
pub mod formats;
pub mod ledger;
pub mod log;
pub mod survey;
pub mod tally;
pub mod watch;
