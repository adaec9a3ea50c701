//! What the HTTP clients have in common. They follow `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`,
//! and trust the system's certificates, or `SSL_CERT_FILE` and `SSL_CERT_DIR`.

use reqwest::blocking::{Client, ClientBuilder};

pub const USER_AGENT: &str = concat!("whisperq/", env!("CARGO_PKG_VERSION"));

/// Must come before a client is built. The NATS client brings ring already, and a second provider would double the C to compile.
pub fn install_tls() {
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The client blocks, so it must not be made or used on an async thread.
pub fn client(configure: impl Fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    install_tls();
    let builder = || configure(Client::builder().user_agent(USER_AGENT));
    // A system without any certificates can still use plain HTTP.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}
