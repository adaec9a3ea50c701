//! What the HTTP clients have in common.

use ureq::tls::{RootCerts, TlsConfig};

pub fn tls() -> TlsConfig {
    // The NATS client brings ring already, and a second provider would double the C to compile.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider.into())
        .build()
}
