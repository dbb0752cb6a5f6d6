//! Where the proxy may lead and which branches may be pushed. `stockade allow` widens both while
//! the run lasts, so each request asks anew.

use std::sync::{Arc, Mutex};

use stockade_keeper::rules::hosts::Fence;

use super::lock;
use crate::plan::hosts::Rule;
use crate::plan::{Launch, Plan, fence};

/// Where the proxy may lead.
pub enum Scope {
    Hosts(Vec<Rule>),
    /// Wherever the agent could connect by itself, less its own servers, which only the broker knows.
    Fenced(Fence),
    Anywhere,
}

#[derive(Clone)]
pub struct Permits {
    scope: Arc<Mutex<Arc<Scope>>>,
    branches: Arc<Mutex<Vec<String>>>,
}

impl Permits {
    pub fn of(plan: &Plan) -> Self {
        Self {
            scope: Arc::new(Mutex::new(scope_of(&plan.launch).into())),
            branches: Arc::new(Mutex::new(plan.credentials.branches.clone())),
        }
    }

    pub fn follow_network_of(&self, launch: &Launch) {
        *lock(&self.scope) = scope_of(launch).into();
    }

    pub fn add_branches(&self, glob: &str) {
        lock(&self.branches).push(glob.into());
    }

    pub(super) fn scope(&self) -> Arc<Scope> {
        lock(&self.scope).clone()
    }

    pub(super) fn branches(&self) -> Vec<String> {
        lock(&self.branches).clone()
    }
}

fn scope_of(launch: &Launch) -> Scope {
    if !launch.network.is_restricted() {
        return fence::of(launch).map_or(Scope::Anywhere, Scope::Fenced);
    }
    let mut rules = launch.allow_hosts.clone();
    for to in launch.local_addresses() {
        rules.extend(Rule::for_local(to));
    }
    Scope::Hosts(rules)
}
