//! One run, from its options to its receipt: plan, set up, launch, watch, and account.

mod activity;
mod arguments;
mod assignment;
mod choice;
mod conformance;
mod ending;
mod filter;
pub mod finish;
mod job;
mod launch;
mod link;
mod loans;
mod logins;
pub mod mend;
pub mod native;
mod pause;
mod picker;
mod questions;
pub mod record;
pub mod recover;
pub mod sealing;
mod services;
mod setup;
mod shared_tmp;
mod signals;
mod signing;
mod stdin;
mod stop_fifo;
mod terminal;
mod watch;

pub use choice::SessionChoice;
pub use job::Job;
pub use launch::{Finished, Started};
pub use link::{dismiss_keeper, fork_keeper};
pub use pause::Pause;
