//! Black-box tests of the real binary, on the real kernel, with the real CLIs.
#![allow(clippy::unwrap_used)]

mod bad_input;
mod broker;
mod call_table;
mod capture;
mod commands;
mod confinement;
mod contracts;
mod effects;
mod explain;
mod formats;
mod git;
mod harness_checks;
mod home;
mod identities;
mod lifetime;
mod markdown;
mod projects;
mod readers;
mod real_clis;
mod real_interactive;
mod resume;
mod sockets;
mod stores;
mod support;
mod terminal;
