//! Runs agent CLIs under a write contract that the Linux kernel enforces, and hands back a receipt.
//!
//! The interface is the `stockade` command; see the manual in `docs/`. [`Run`] starts a run from a
//! Rust program.

// Each module imports only from those below it, which `tests/stockade/layout.rs` checks. The blank
// lines keep rustfmt from sorting them.
#[cfg(fuzzing)]
pub mod fuzzing;

mod api;

mod cli;

mod service;

mod bundle;

mod export;

mod run;

mod diagnostics;

mod scripted;

mod gateway;

mod checked;

mod changes;

mod transcript;

mod receipt;

mod redact;

mod session;

mod plan;

mod contract;

mod harness;

mod files;

mod input;

mod error;
mod line_diff;
mod os_text;
mod parallel;
mod random;
mod runtime;
mod text;

pub use api::{Ended, Error, Run, Running};

/// The binary's entry point, which is no part of the interface.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
