//! stockade's trusted core: all that runs in the keeper, or in the agent before it executes its
//! command. `docs/audit.md` in the repository says in which order to read it.
//!
//! What is public here is public for the supervisor, and may change in any release.

// Each module imports only from those listed after it.
mod keeper;

mod agent;

mod broker;

mod tracer;

mod confine;

pub mod record;

pub mod tree;

pub mod protocol;

pub mod rules;

pub mod failure;

pub mod os_text;

#[allow(unsafe_code)]
pub mod sys;

pub use confine::trapped;
pub use keeper::fork;
