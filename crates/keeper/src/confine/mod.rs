//! What a process gives up for good: its privileges, and what Landlock takes away.

pub mod landlock;
pub mod privileges;
pub mod trapped;
