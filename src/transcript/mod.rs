//! Transcripts: copying a CLI's native store out of the agent's reach, reading it into one event
//! model, and adding it up for the receipt. Everything read here is hostile input.

mod ahead;
pub mod answer;
pub mod capture;
mod condensed;
mod continued;
mod copies;
mod database;
pub mod dedup;
pub mod event;
pub mod event_log;
pub mod formats;
pub mod iterations;
pub mod live;
pub mod places;
pub mod replay;
pub mod result;
pub mod scan;
pub mod stream;
pub mod summary;
