//! The CLI's own proxy. It stands in for the vendor's host, so that the gateway can add the key to
//! the CLI's calls there. Any other host is treated as the egress proxy treats it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, debug};

use super::credentials::certificate;
use super::egress::{self, Egress};
use super::routes::Gateway;
use super::sending::MAX_OWN_ANSWER;
use super::{Body, gateway_span, plain, refuse, serve_http, tls, whole};
use crate::error::Result;
use crate::plan::keys::split_scheme;
use crate::plan::model::vendor::{BUNDLE, CERTIFICATES, PROXY_LOGIN, VendorProxy};
use crate::plan::upstream::Url;
use crate::plan::{Plan, credentials};

const OTHER_PROXY: &str = "your organisation's managed settings name a proxy that was not known at \
    launch; run the CLI once outside stockade, or add `--gateway off`";

pub struct Vendor {
    plan: VendorProxy,
    origin: Url,
    acceptor: TlsAcceptor,
    gateway: Arc<Gateway>,
    egress: Egress,
}

pub fn is_from_cli(request: &Request<Incoming>) -> bool {
    let given = request.headers().get(header::PROXY_AUTHORIZATION).and_then(|it| it.to_str().ok());
    given.is_some_and(|given| split_scheme(given).1 == BASE64_STANDARD.encode(PROXY_LOGIN))
}

/// Hooks and servers inherit the CLI's proxy. Most programs take a file of certificates in place of
/// their usual roots, so this one has all that they could have trusted otherwise.
fn write_bundle(plan: &Plan, vendor: &VendorProxy) -> Result<()> {
    let runs_own =
        [CERTIFICATES, credentials::CERTIFICATES].map(|it| plan.place.wrappers().join(it));
    let mut bundle = tls::system_roots().to_vec();
    for file in runs_own.iter().chain(&vendor.own_bundles).filter(|file| file.is_file()) {
        for found in rustls_native_certs::load_certs_from_paths(Some(file.as_path()), None).certs {
            if !bundle.contains(&found) {
                bundle.push(found);
            }
        }
    }
    certificate::write(plan, bundle, BUNDLE)
}

impl Vendor {
    pub fn new(
        plan: &Plan,
        vendor: &VendorProxy,
        gateway: Arc<Gateway>,
        egress: Egress,
    ) -> Result<Self> {
        let origin = plan.model.routes[0].url.clone();
        let named = tls::named_roots(&plan.model.upstream.ca_files)?;
        let acceptor =
            certificate::issue(plan, [origin.host.clone()].into(), &named, CERTIFICATES)?;
        write_bundle(plan, vendor)?;
        Ok(Self { plan: vendor.clone(), origin, acceptor, gateway, egress })
    }

    pub async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Response<Body> {
        let to = egress::destination(&request, &self.egress.permits.scope());
        let is_vendor = to.is_some_and(|to| to.to_string() == self.origin.to_string());
        if request.method() != Method::CONNECT || !is_vendor {
            return self.egress.handle(request, permit).await;
        }
        if let Some(refusal) = egress::refusal_if_crowded(&permit) {
            return refuse(request, refusal).await;
        }
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = self.stand_in(request).await {
                debug!(%error, "the CLI's tunnel to its vendor broke off");
            }
        });
        Response::new(whole(""))
    }

    async fn stand_in(&self, request: Request<Incoming>) -> std::io::Result<()> {
        let tunnel = hyper::upgrade::on(request).await.map_err(std::io::Error::other)?;
        let stream = self.acceptor.accept(TokioIo::new(tunnel)).await?;
        let answer = |request| {
            let span = gateway_span(&request);
            self.answer(request).instrument(span)
        };
        serve_http(stream, answer).await;
        Ok(())
    }

    /// A call that does not get the key goes on as it is, if the run may reach the host at all.
    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        if let Some(routed) = self.gateway.find_vendor_route(&request).await {
            let is_for_settings = self.plan.settings_path.as_deref() == Some(request.uri().path());
            let response = self.gateway.forward(request, routed).await;
            return if is_for_settings { self.check_settings(response).await } else { response };
        }
        match self.egress.decide(&self.origin).await {
            Ok(addresses) => self.egress.pass(request, &self.origin, addresses).await,
            Err(refusal) => refuse(request, self.egress.refusal(refusal)).await,
        }
    }

    /// The CLI would obey a proxy that these settings name. The gateway has chosen its own by now,
    /// and sends nothing rather than go round the organisation's.
    async fn check_settings(&self, response: Response<Body>) -> Response<Body> {
        let (head, body) = response.into_parts();
        let Ok(body) = Limited::new(body, MAX_OWN_ANSWER).collect().await else {
            return plain(StatusCode::BAD_GATEWAY, "the managed settings broke off");
        };
        let body = body.to_bytes();
        if serde_json::from_slice(&body).is_ok_and(|answer| self.plan.changes_proxy(&answer)) {
            self.gateway.close(OTHER_PROXY);
        }
        Response::from_parts(head, whole(body))
    }
}
