//! What a process gives up for good: its privileges, and what Landlock and seccomp take away.

pub mod filter;
pub mod landlock;
pub mod privileges;
pub mod seccomp;
pub mod trapped;
