//! Black-box tests of the real binary, on the real kernel, with the real CLIs.
#![allow(clippy::unwrap_used)]

mod bad_input;
mod capture;
mod commands;
mod confinement;
mod harness_checks;
mod home;
mod lifetime;
mod readers;
mod real_clis;
mod real_interactive;
mod resume;
mod support;
mod terminal;
