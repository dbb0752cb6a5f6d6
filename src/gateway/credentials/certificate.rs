//! The certificate with which the supervisor stands in for the hosts that have a route.
//! It is no authority: it names those hosts only, and its key lives and dies with the run.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::gateway::tls;
use crate::plan::Plan;
use crate::plan::credentials::CERTIFICATES;
use crate::plan::hosts::{bare, literal};

const PEM_LINE_BYTES: usize = 48;

/// Also writes the file from which the run's tools learn to trust it. A tool takes such a file in
/// place of its usual roots, so those are in it too.
pub fn make(plan: &Plan, named_roots: &[CertificateDer<'static>]) -> Result<TlsAcceptor> {
    let urls = plan.credentials.routes().map(|route| &route.url).filter(|url| url.tls);
    let mut hosts: BTreeSet<_> = urls.map(|url| bare(&url.host).to_owned()).collect();
    // Through a proxy, npm checks the certificate of a bare address against this name.
    if hosts.iter().any(|host| literal(host).is_some()) {
        hosts.insert("localhost".into());
    }
    issue(plan, hosts, named_roots.iter().chain(tls::system_roots()), CERTIFICATES)
}

/// Makes a certificate for `hosts`, and writes it with `roots` to the run's file `name`.
pub fn issue<'a>(
    plan: &Plan,
    hosts: BTreeSet<String>,
    roots: impl IntoIterator<Item = &'a CertificateDer<'static>>,
    name: &str,
) -> Result<TlsAcceptor> {
    let (own, config) = sign(hosts).map_err(io::Error::other).step("make the run's certificate")?;
    write(plan, [own].into_iter().chain(roots.into_iter().cloned()), name)?;
    Ok(Arc::new(config).into())
}

pub fn write(
    plan: &Plan,
    certificates: impl IntoIterator<Item = CertificateDer<'static>>,
    name: &str,
) -> Result<()> {
    let mut file = String::new();
    for certificate in certificates {
        file.push_str("-----BEGIN CERTIFICATE-----\n");
        for line in certificate.chunks(PEM_LINE_BYTES) {
            BASE64_STANDARD.encode_string(line, &mut file);
            file.push('\n');
        }
        file.push_str("-----END CERTIFICATE-----\n");
    }
    let wrappers = plan.place.wrappers();
    let dir = Dir::open(&wrappers).map(|dir| dir.owned_by(plan.launch.owner()));
    let written = dir.and_then(|dir| dir.replace_file(name.as_ref(), file.as_bytes()));
    written.store("write", &wrappers.join(name))?;
    Ok(())
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

fn sign(hosts: BTreeSet<String>) -> Result<(CertificateDer<'static>, ServerConfig), Failure> {
    let key = KeyPair::generate()?;
    let mut params = CertificateParams::new(Vec::from_iter(hosts))?;
    params.distinguished_name.push(DnType::CommonName, "stockade, for one run");
    params.is_ca = IsCa::ExplicitNoCa;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let certificate = params.self_signed(&key)?.der().clone();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.clone()], key)?;
    Ok((certificate, config))
}
