//! What the HTTP clients have in common. They follow `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`,
//! and trust the system's certificates, or `SSL_CERT_FILE` and `SSL_CERT_DIR`.

use reqwest::{Client, ClientBuilder, blocking};

const USER_AGENT: &str = concat!("whisperq/", env!("CARGO_PKG_VERSION"));

/// `finish` gives a builder its own settings, and builds it.
pub fn client<T>(finish: impl Fn(ClientBuilder) -> reqwest::Result<T>) -> reqwest::Result<T> {
    // The NATS client brings ring already, and a second provider would double the C to compile.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = || Client::builder().user_agent(USER_AGENT);
    // A system without any certificates can still use plain HTTP.
    finish(builder()).or_else(|_| finish(builder().tls_certs_only([])))
}

/// It must not be made or used on an async thread.
pub fn blocking_client(
    configure: impl Fn(blocking::ClientBuilder) -> blocking::ClientBuilder,
) -> reqwest::Result<blocking::Client> {
    client(|builder| configure(builder.into()).build())
}
