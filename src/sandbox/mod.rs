//! The confined side of a run: the keeper process, and the Landlock and seccomp layers
//! that it puts around the agent.

mod agent;
pub mod keeper;
mod landlock;
mod privileges;
pub mod protocol;
pub mod seccomp;
pub mod tree;
