//! The parts of the user's set-up that do not come into a run, each with its remedy.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::environment::{Env, holds_secret};
use super::host::Host;
use crate::harness::Harness;
use crate::harness::glob::matches_name;

/// A shell keeps these for itself.
const UNREMARKABLE: &[&str] = &["_", "OLDPWD", "SHLVL"];
const SECRET: &str = "it may hold a secret";
const UNLISTED: &str = "no tool's file lists it";

fn pass(variable: &str) -> String {
    format!("Add `--env {variable}`.")
}

fn moves_store(harness: &Harness, variable: &String) -> bool {
    harness.forbidden_env.contains(variable) || harness.store_env.contains_key(variable)
}

fn moved_store(variable: &str) -> NotCarried {
    let remedy = "Run with `--harness none`, and get a receipt without usage.";
    NotCarried::new(variable, "it would move the CLI's transcript or turn it off", remedy)
}

/// The variables that this process has, and that the one which started it was not started with.
fn set_for_call(host: &Host) -> Vec<(&String, &OsString)> {
    let Ok(callers) = std::fs::read(format!("/proc/{}/environ", nix::unistd::getppid())) else {
        return Vec::new();
    };
    let callers: HashSet<_> = callers.split(|&byte| byte == 0).collect();
    let is_new = |(name, value): &(&String, &OsString)| {
        !callers.contains(&[name.as_bytes(), b"=", value.as_encoded_bytes()].concat()[..])
    };
    host.env.iter().filter(is_new).collect()
}

/// A part of the user's set-up that did not come in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NotCarried {
    /// A variable's name, a file, or some keys in a file. Never a value.
    pub what: String,
    pub why: String,
    pub remedy: String,
}

impl NotCarried {
    pub fn new(what: impl Display, why: impl Display, remedy: impl Display) -> Self {
        Self { what: what.to_string(), why: why.to_string(), remedy: remedy.to_string() }
    }

    /// How a launch says it.
    pub fn warning(&self) -> String {
        format!("not carried in: {}: {}. {}", self.what, self.why, self.remedy)
    }

    /// Whether it is one of the many variables that no run gets unasked.
    pub fn is_unremarkable_variable(&self) -> bool {
        [SECRET, UNLISTED].contains(&self.why.as_str()) && self.remedy == pass(&self.what)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Omissions {
    pub all: Vec<NotCarried>,
    /// For those that could change a result with no error to show it.
    pub warnings: Vec<String>,
}

impl Omissions {
    pub fn record(&mut self, omitted: NotCarried) {
        if !self.all.iter().any(|known| known.what == omitted.what) {
            self.all.push(omitted);
        }
    }

    /// Records it, and has the launch say so.
    pub fn announce(&mut self, omitted: NotCarried) {
        let warning = omitted.warning();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
        self.record(omitted);
    }

    /// Takes back what was said of the things whose names end in `ending`.
    pub fn withdraw(&mut self, ending: &str) {
        for omitted in self.all.extract_if(.., |omitted| omitted.what.ends_with(ending)) {
            let start = format!("not carried in: {}: ", omitted.what);
            self.warnings.retain(|warning| !warning.starts_with(&start));
        }
    }

    /// A program that calls a shim expects the variables that it set for the call to arrive. They
    /// are not passed unasked, since it may have loaded them from a file of secrets.
    pub fn add_set_for_call(&mut self, host: &Host, harness: Option<&Harness>, env: &Env) {
        let (mut dropped, own) = (Vec::new(), harness.map(|harness| &harness.environment.pass));
        for (name, value) in set_for_call(host) {
            let is_clis = own.into_iter().flatten().any(|pattern| matches_name(pattern, name));
            if UNREMARKABLE.contains(&&**name)
                || ["PATH", "PWD", "STOCKADE_CONFIG_DIR", "STOCKADE_HOME"].contains(&&**name)
            {
                continue;
            } else if harness.is_some_and(|harness| moves_store(harness, name)) {
                self.record(moved_store(name));
            } else if !env.contains_key(name) && !value.is_empty() {
                self.record(NotCarried::new(name, "it was set for the call", pass(name)));
                dropped.push(name.as_str());
            } else if env.get(name).is_some_and(|inside| inside != value) && !is_clis {
                let why = "it was set for the call, and a run has a value of its own";
                self.record(NotCarried::new(name, why, "`--dry-run` shows that value."));
            }
        }
        if !dropped.is_empty() {
            self.warnings.push(format!(
                "not carried in: {}: set for this call. Make the shim with `--env NAME` for each that the agent needs.",
                dropped.join(", ")
            ));
        }
    }

    /// Records each of the caller's variables that the run's `env` lacks.
    pub fn add_variables(&mut self, host: &Host, harness: Option<&Harness>, env: &Env) {
        for (name, value) in &host.env {
            if env.contains_key(name)
                || UNREMARKABLE.contains(&&**name)
                || name.starts_with("STOCKADE_")
            {
                continue;
            }
            self.record(if harness.is_some_and(|harness| moves_store(harness, name)) {
                moved_store(name)
            } else if holds_secret(name, value) {
                NotCarried::new(name, SECRET, pass(name))
            } else {
                NotCarried::new(name, UNLISTED, pass(name))
            });
        }
    }
}
