//! stockade's trusted core: all that runs in the keeper, or in the agent before it executes its
//! command. `docs/audit.md` says in which order to read it.

pub mod os_text;
#[allow(unsafe_code)]
pub mod sys;
