//! Whom the supervisor trusts: the system's roots, and the certificates that the user named.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::error::{Code, Context, Result};

pub fn system_roots() -> &'static [CertificateDer<'static>] {
    static ROOTS: LazyLock<Vec<CertificateDer>> =
        LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
    &ROOTS
}

pub fn provider() -> Arc<CryptoProvider> {
    // It has no post-quantum key exchange; the provider that has is a far larger build.
    #[allow(deprecated)]
    Arc::new(tokio_rustls::rustls::crypto::ring::default_provider())
}

/// They are read at the launch, since the agent may be able to write such a file later.
pub fn named_roots(ca_files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let mut named = Vec::new();
    for file in ca_files {
        let found = rustls_native_certs::load_certs_from_paths(Some(file), None).certs;
        if found.is_empty() {
            let what = format!("{} holds no certificate that can be read", file.display());
            return Err(Code::InvalidArguments
                .error(what, "Name a PEM file, or unset the variable that names this one."));
        }
        named.extend(found);
    }
    Ok(named)
}

pub fn connector(named: Vec<CertificateDer<'static>>) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(system_roots().iter().chain(&named).cloned());
    let provider = provider();
    let usual = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), Arc::clone(&provider))
        .build()
        .map_err(|_| {
            Code::LaunchFailed.error(
                "this host has no root certificates",
                "Install ca-certificates, or set SSL_CERT_FILE.",
            )
        })?;
    let verifier = Arc::new(Verifier { usual, named });
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config
        .map_err(std::io::Error::other)
        .step("set up TLS")?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    Ok(Arc::new(config.with_no_client_auth()).into())
}

/// The usual checks, but for one: a server may present the very certificate that the user named
/// although it is marked as an authority, which is how `openssl req -x509` makes them.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    named: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(leaf, chain, name, ocsp, now) {
            // The dates are checked before this is.
            Err(Error::InvalidCertificate(CertificateError::Other(why)))
                if why.to_string() == "CaUsedAsEndEntity" && self.named.contains(leaf) =>
            {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
