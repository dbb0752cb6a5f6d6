//! A CLI may call its vendor beside the model, and past the endpoint that it was given. That is how
//! it learns an organisation's managed settings. Those calls need the real key too, so the CLI is
//! given the supervisor as its proxy, which stands in for the vendor's host.

use std::collections::BTreeMap;

use super::{Model, own_proxy};
use crate::error::{Context as _, Result};
use crate::harness::gateway::Vendor;
use crate::plan::context::Context;
use crate::plan::sources::Sources;
use crate::plan::tools::Script;
use crate::plan::upstream::Url;
use crate::text::shell_quote;

/// The user and the password in the CLI's proxy URL. They only tell its requests from the tools'.
pub const PROXY_LOGIN: &str = "stockade:cli";
pub const CERTIFICATES: &str = "vendor-certificates.pem";
const RESTORE: &str = "stockade-restore-proxy";

#[derive(Clone, Debug)]
pub struct VendorProxy {
    /// The calls that get the key, as `METHOD /path`.
    pub calls: Vec<String>,
    /// Lines of shell that give the CLI's commands the proxy variables that they would have had.
    restore: String,
}

impl Model {
    /// For the first route, if that leads to the vendor itself.
    pub(super) fn keep_vendor_calls(
        &mut self,
        vendor: &Vendor,
        sources: &Sources,
        context: &Context,
    ) -> Result<()> {
        let is_vendor = |url: &Url| format!("{url}{}", url.path) == vendor.url;
        let Some(route) = self.routes.first().filter(|route| is_vendor(&route.url)) else {
            return Ok(());
        };
        self.pins.push(vendor.pin.clone());
        let is_restricted = context.rules.restricts_network();
        if route.keys.is_empty() && !is_restricted {
            // The CLI has its own credential, and can reach the vendor by itself.
            return Ok(());
        }
        let path = |name| context.paths.wrappers().join(name).to_string_lossy().into_owned();
        let proxy = own_proxy(context.paths.port).replace("//", &format!("//{PROXY_LOGIN}@"));
        let pin = vendor.proxy_pin.with(&[
            ("{proxy}", &proxy),
            ("{certificates}", &path(CERTIFICATES)),
            ("{restore}", &path(RESTORE)),
        ]);
        self.pins.push(pin.step("pin the CLI's proxy")?);
        let mut calls = vendor.calls.clone();
        if !is_restricted {
            calls.extend(vendor.reporting_calls.iter().cloned());
        }
        self.vendor = Some(VendorProxy { calls, restore: self.restore(vendor, sources, context) });
        Ok(())
    }

    fn restore(&self, vendor: &Vendor, sources: &Sources, context: &Context) -> String {
        let first = |reference: &str| Some(sources.all(reference, "").first()?.text()?.to_owned());
        let port = context.paths.port;
        let pinned = self.proxy_variables(context.rules.restricts_network(), port);
        let pinned = BTreeMap::from_iter(pinned);
        let mut script = String::new();
        for name in ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"] {
            let value = match pinned.get(name) {
                Some(value) => Some(value.clone()),
                None if self.relayed.contains(name) => Some(own_proxy(port)),
                None => first(&format!("env:{name}")),
            };
            script += &match value {
                Some(value) => format!("export {name}={}\n", shell_quote(&value)),
                None => format!("unset {name}\n"),
            };
        }
        if let Some(own) = vendor.own_restore.as_deref().and_then(first) {
            script += &format!("[ ! -r {0} ] || . {0}\n", shell_quote(&own));
        }
        script
    }

    /// The files that the CLI's proxy needs. The launch fills in the certificates.
    pub fn vendor_files(&self) -> Vec<Script> {
        let Some(vendor) = &self.vendor else { return Vec::new() };
        let file =
            |name: &str, content: &str| Script { command: name.into(), content: content.into() };
        vec![file(RESTORE, &vendor.restore), file(CERTIFICATES, "")]
    }
}
