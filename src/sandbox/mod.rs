//! The confined side of a run: the keeper process, the Landlock and seccomp layers
//! that it puts around the agent, and the broker.

mod agent;
mod broker;
mod ignored;
pub mod journal;
pub mod keeper;
mod landlock;
mod originals;
mod privileges;
pub mod protocol;
mod seccomp;
pub mod tree;
