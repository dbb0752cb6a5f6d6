//! The confined side of a run: the keeper process, the Landlock and seccomp layers
//! that it puts around the agent, and the broker.

#[path = "../../crates/keeper/src/agent.rs"]
mod agent;
#[path = "../../crates/keeper/src/broker/mod.rs"]
mod broker;
#[path = "../changes/ignored.rs"]
mod ignored;
#[path = "../../crates/keeper/src/record/journal.rs"]
pub mod journal;
#[path = "../../crates/keeper/src/keeper.rs"]
pub mod keeper;
#[path = "../../crates/keeper/src/confine/landlock.rs"]
mod landlock;
#[path = "../../crates/keeper/src/record/originals.rs"]
mod originals;
#[path = "../../crates/keeper/src/confine/privileges.rs"]
mod privileges;
#[path = "../../crates/keeper/src/protocol.rs"]
pub mod protocol;
#[path = "../../crates/keeper/src/confine/seccomp.rs"]
mod seccomp;
#[path = "../../crates/keeper/src/tree.rs"]
pub mod tree;
