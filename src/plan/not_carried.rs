//! The parts of the user's set-up that do not come into a run, each with its remedy.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::environment::{Env, holds_secret};
use super::host::Host;
use crate::harness::Harness;

/// A shell keeps these for itself.
const UNREMARKABLE: &[&str] = &["_", "OLDPWD", "SHLVL"];
const SECRET: &str = "it may hold a secret";
const UNLISTED: &str = "no tool's file lists it";

fn pass(variable: &str) -> String {
    format!("Add `--env {variable}`.")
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

    /// Records each of the caller's variables that the run's `env` lacks.
    pub fn add_variables(&mut self, host: &Host, harness: Option<&Harness>, env: &Env) {
        for (name, value) in &host.env {
            if env.contains_key(name)
                || UNREMARKABLE.contains(&&**name)
                || name.starts_with("STOCKADE_")
            {
                continue;
            }
            let moves_store = |harness: &Harness| {
                harness.forbidden_env.contains(name) || harness.store_env.contains_key(name)
            };
            self.record(if harness.is_some_and(moves_store) {
                let remedy = "Run with `--harness none`, and get a receipt without usage.";
                NotCarried::new(name, "it would move the CLI's transcript or turn it off", remedy)
            } else if holds_secret(name, value) {
                NotCarried::new(name, SECRET, pass(name))
            } else {
                NotCarried::new(name, UNLISTED, pass(name))
            });
        }
    }
}
