//! What callers and workers both need of NATS.

pub mod cleanup;
pub mod jetstream;

use std::time::Duration;

use anyhow::{Context as _, Result};
use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, Event, HeaderMap, ServerAddr, ServerError};

use crate::settings::{Login, Nats};

/// Left free in a message for the headers of a reply or a stored result.
const HEADER_ROOM: usize = 128;

pub fn connect_options(settings: &Nats) -> Result<ConnectOptions> {
    let mut options = match settings.access.login.clone().or(servers(settings)?.iter().find_map(login_in_url))
    {
        None => ConnectOptions::new(),
        Some(Login::Password { user, password }) => ConnectOptions::with_user_and_password(user, password),
        Some(Login::Token(token)) => ConnectOptions::with_token(token),
        Some(Login::Nkey(seed)) => ConnectOptions::with_nkey(seed),
        Some(Login::Creds(creds)) => ConnectOptions::with_credentials(&creds)
            .ok()
            .context("`nats.creds_file` does not hold a user's JWT and seed")?,
    };
    if let Some(ca) = &settings.access.ca {
        options = options.add_root_certificates(ca.clone()).require_tls(true);
    }
    if let Some((certificate, key)) = &settings.access.identity {
        options = options.add_client_certificate(certificate.clone(), key.clone()).require_tls(true);
    }
    if let Some(prefix) = &settings.inbox_prefix {
        options = options.custom_inbox_prefix(prefix);
    }
    Ok(if settings.access.tls_first { options.tls_first() } else { options })
}

/// With these options a service does not wait for the server, reconnects for ever, and notices a connection that has been cut
/// off after three `ping_interval`s.
pub fn persistent(options: ConnectOptions, ping_interval: Duration) -> ConnectOptions {
    let delay = |attempt: usize| Duration::from_millis((attempt.saturating_sub(1) as u64 * 50).min(1000));
    options
        .retry_on_initial_connect()
        .max_reconnects(None)
        .reconnect_delay_callback(delay)
        .ping_interval(ping_interval)
}

/// The subject for which the server has refused permission, if that is the event.
pub fn refused_subject(event: &Event) -> Option<&str> {
    match event {
        Event::ServerError(ServerError::Other(error)) if error.starts_with("Permissions Violation") => {
            Some(error.split('"').nth(1).unwrap_or(error))
        }
        _ => None,
    }
}

/// A count that changes whenever the client has reconnected.
pub fn connections_made(client: &Client) -> u64 {
    client.statistics().connects.load(std::sync::atomic::Ordering::Relaxed)
}

/// async-nats ignores a URL's credentials, though every other NATS client reads them.
fn login_in_url(server: &ServerAddr) -> Option<Login> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let user = decode(server.username()?);
    Some(match server.password() {
        Some(password) => Login::Password { user, password: decode(password) },
        None => Login::Token(user),
    })
}

pub fn servers(settings: &Nats) -> Result<Vec<ServerAddr>> {
    // The address is not quoted, because it may hold a password.
    let parse = |url: &String| {
        url.parse().ok().context("the setting `nats.url` must be an address such as nats://127.0.0.1:4222")
    };
    settings.urls.iter().map(parse).collect()
}

/// The servers' addresses without credentials, for messages.
pub fn addresses(settings: &Nats) -> String {
    let servers = servers(settings).unwrap_or_default();
    servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect::<Vec<_>>().join(", ")
}

pub fn is_up(client: &Client) -> bool {
    client.connection_state() == State::Connected
}

/// The bytes that headers take in a message.
pub fn headers_size(headers: &HeaderMap) -> usize {
    let line = |name: &str, value: &str| name.len() + value.len() + ": \r\n".len();
    let lines = headers
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| line(name.as_ref(), value.as_str())));
    "NATS/1.0\r\n\r\n".len() + lines.sum::<usize>()
}

/// The most bytes that the body of a message of `limit` bytes may have.
pub fn body_room(limit: usize) -> usize {
    limit.saturating_sub(HEADER_ROOM)
}
