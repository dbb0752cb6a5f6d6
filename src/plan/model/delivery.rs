//! The steps of the model's plan that settle what a run gets in place of a subscription login.

use std::path::{Path, PathBuf};

use tracing::debug;

use super::{Model, Route};
use crate::contract::Contract;
use crate::error::{Context as _, Result};
use crate::harness::Harness;
use crate::harness::login::StandIn;
use crate::plan::carry::{self, Carried};
use crate::plan::context::Context;
use crate::plan::environment::Env;
use crate::plan::keys::Binding;
use crate::plan::logins::{Delivery, Reach, Subscription};
use crate::plan::paths::RunPaths;
use crate::plan::shield::{self, FROZEN_DIR, MEMORY_DIR, SAVED_DIR, SCRIPT_DIR, Shield, TOKEN_DIR};
use crate::plan::sources::Sources;

impl Model {
    /// Chooses what the run gets in place of the login. `is_sent` says whether the CLI sends the
    /// login to its model's endpoint, which is the only route so far.
    pub(super) fn deliver_login(
        &mut self,
        is_sent: bool,
        sources: &Sources,
        context: &Context,
    ) -> Result<()> {
        let Some(mut subscription) = self.subscription.take() else { return Ok(()) };
        let login = &subscription.login;
        let goes_around_gateway =
            context.rules.gateway == Some(false) || is_sent && self.routes.is_empty();
        if let Some(stand_in) = &login.stand_in
            && !(goes_around_gateway && subscription.is_used)
        {
            let key = self.keys.add_for_login();
            if let Some(route) = self.routes.first_mut()
                && subscription.is_used
            {
                if is_sent {
                    route.keys.push(Binding { key, header: None });
                    route.open = false;
                }
                self.route_account(stand_in, key, sources, context)?;
            }
            subscription.delivery = Delivery::StandIn { key };
        } else {
            if let Some(route) = self.routes.first_mut() {
                route.open = true;
            }
            if let Some(contract) = &login.shield
                && context.confined
            {
                let shield = Shield::new(contract, sources, context);
                self.pins.push(shield.pin(contract, context.paths)?);
                subscription.delivery = Delivery::Shielded(shield);
                let what = "the login's access token, to what the CLI starts with no shell prefix";
                self.outline.readable_secrets.push(what.into());
            } else {
                let what = format!("the access token in ~/{}", login.file);
                self.outline.readable_secrets.push(what);
            }
        }
        if let Some(keyring) = &login.keyring
            && subscription.in_keyring
        {
            self.pins.push(keyring.pin.clone());
        }
        debug!(
            file = login.file,
            subscription.in_keyring,
            has_stand_in = matches!(subscription.delivery, Delivery::StandIn { .. }),
            is_shielded = matches!(subscription.delivery, Delivery::Shielded(_)),
            "the run uses a subscription login"
        );
        self.subscription = Some(subscription);
        Ok(())
    }

    /// Puts the gateway in front of the CLI's calls about its account, which need the token too.
    fn route_account(
        &mut self,
        stand_in: &StandIn,
        key: usize,
        sources: &Sources,
        context: &Context,
    ) -> Result<()> {
        let Some(text) = sources.fill(&stand_in.account_url, "") else { return Ok(()) };
        let url = self.usable_url(&text)?;
        let mut calls = stand_in.account_calls.clone();
        if !context.rules.restricts_network() {
            calls.extend(stand_in.connector_calls.iter().cloned());
        }
        // The CLI tells the kind of backend from the endpoint's path, so its address keeps that.
        let address = format!("{}{}", self.next_address(context), url.path);
        let token = &self.keys.keys[key].token.0;
        let pin = stand_in.pin.with(&[("{gateway}", &address), ("{token}", token)]);
        self.pins.push(pin.step("pin the gateway")?);
        let keys = vec![Binding { key, header: None }];
        self.routes.push(Route { url, keys, open: false, account_calls: Some(calls) });
        Ok(())
    }

    /// This comes after the keys have been accounted for, since its edits hide none.
    pub(super) fn shield_direct_commands(
        &mut self,
        sources: &Sources,
        paths: &RunPaths,
        warnings: &mut Vec<String>,
    ) {
        if let Some(Subscription { login, delivery: Delivery::Shielded(_), .. }) =
            &self.subscription
            && let Some(contract) = &login.shield
        {
            for field in shield::wrap_direct_commands(contract, sources, paths, &mut self.keys) {
                let field = field.describe();
                warnings.push(format!(
                    "{field} can read your login's access token; write it as one `command`, with no `args`"
                ));
            }
        }
    }

    pub fn shield(&self) -> Option<&Shield> {
        match &self.subscription.as_ref()?.delivery {
            Delivery::Shielded(shield) => Some(shield),
            Delivery::StandIn { .. } | Delivery::Readable => None,
        }
    }

    /// The directories that a shielded login needs the CLI to read.
    pub fn shield_dirs(&self, paths: &RunPaths) -> Vec<PathBuf> {
        match self.subscription.as_ref().map(|it| &it.delivery) {
            Some(Delivery::Shielded(_)) => {
                [TOKEN_DIR, SCRIPT_DIR, FROZEN_DIR, MEMORY_DIR, SAVED_DIR]
                    .map(|dir| paths.shield().join(dir))
                    .into()
            }
            _ => Vec::new(),
        }
    }

    pub fn complete_shield(
        &mut self,
        also_frozen: Vec<PathBuf>,
        contract: &mut Contract,
        paths: &RunPaths,
        env: &mut Env,
    ) -> Result<()> {
        match self.subscription.as_mut().map(|it| &mut it.delivery) {
            Some(Delivery::Shielded(shield)) => {
                shield.freeze(also_frozen);
                shield.complete(contract, paths, env)
            }
            _ => Ok(()),
        }
    }

    /// Finds the CLI that refreshes the login. Returns the warnings.
    pub fn complete_logins(
        &mut self,
        harness: &Harness,
        contract_file: Option<&Path>,
        carried: &[Carried],
        reach: &Reach,
    ) -> Vec<String> {
        let mut warnings = carry::expiry_warnings(harness, carried);
        if let Some(subscription) = &mut self.subscription
            && subscription.is_used
        {
            subscription.cli =
                reach.outside_cli(harness, contract_file, &subscription.login, carried);
            if let Err(why) = &subscription.cli {
                warnings.push(format!(
                    "your login lasts until its access token expires, since {why}; to renew it, use the CLI outside stockade"
                ));
            }
        }
        warnings
    }
}
