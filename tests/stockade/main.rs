//! Black-box tests of the real binary, on the real kernel, with the real CLIs.
#![allow(clippy::unwrap_used)]

mod bad_input;
mod broker;
mod budgets;
mod call_table;
mod capture;
mod commands;
mod confinement;
mod contracts;
mod effects;
mod explain;
mod formats;
mod gateway;
mod git;
mod harness_checks;
mod home;
mod identities;
mod keys;
mod lifetime;
mod logins;
mod markdown;
mod network;
mod projects;
mod readers;
mod real_clis;
mod real_gateway;
mod real_interactive;
mod resume;
mod sockets;
mod stores;
mod support;
mod terminal;
mod witness;
