//! The CLI's own proxy. It stands in for the vendor's host, so that the gateway can add the key to
//! the CLI's calls there. Any other host is treated as the egress proxy treats it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::{Method, Request, Response, header};
use hyper_util::rt::TokioIo;
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, debug};

use super::credentials::certificate;
use super::egress::{self, Egress};
use super::routes::Gateway;
use super::{Body, gateway_span, refuse, serve_http, tls, whole};
use crate::error::Result;
use crate::plan::Plan;
use crate::plan::keys::split_scheme;
use crate::plan::model::vendor::{CERTIFICATES, PROXY_LOGIN};
use crate::plan::upstream::Url;

pub struct Vendor {
    origin: Url,
    acceptor: TlsAcceptor,
    gateway: Arc<Gateway>,
    egress: Egress,
}

pub fn is_from_cli(request: &Request<Incoming>) -> bool {
    let given = request.headers().get(header::PROXY_AUTHORIZATION).and_then(|it| it.to_str().ok());
    given.is_some_and(|given| split_scheme(given).1 == BASE64_STANDARD.encode(PROXY_LOGIN))
}

impl Vendor {
    pub fn new(plan: &Plan, gateway: Arc<Gateway>, egress: Egress) -> Result<Self> {
        let origin = plan.model.routes[0].url.clone();
        let named = tls::named_roots(&plan.model.upstream.ca_files)?;
        let acceptor =
            certificate::issue(plan, [origin.host.clone()].into(), &named, CERTIFICATES)?;
        Ok(Self { origin, acceptor, gateway, egress })
    }

    pub async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Response<Body> {
        let to = egress::destination(&request, &self.egress.scope);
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
            return self.gateway.forward(request, routed).await;
        }
        match self.egress.decide(&self.origin).await {
            Ok(addresses) => self.egress.pass(request, &self.origin, addresses).await,
            Err(refusal) => refuse(request, self.egress.refusal(refusal)).await,
        }
    }
}
