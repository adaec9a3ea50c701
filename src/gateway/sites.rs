//! Keeps other sites' pages from a gateway without a key. A browser lets any page post a form or open a WebSocket, and
//! a page can make its own name lead to the gateway's address, after which it may read the answers too.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use whisperq_protocol::quoted;

use super::common::Failure;
use crate::settings;

/// No public name ends in one of these.
const PRIVATE: [&str; 4] = [".localhost", ".local", ".internal", ".svc"];

pub fn check(settings: &settings::Gateway, headers: &HeaderMap) -> Result<(), Failure> {
    if settings.has_keys() {
        return Ok(());
    }
    let text =
        |name: &str| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
    let forbidden = |code, message: String| Err(Failure::new(StatusCode::FORBIDDEN, code, message));
    if let Some(host) = text("host").filter(|host| !is_own_host(host, &settings.allow_hosts)) {
        let remedy = "add it to gateway.allow_hosts, or set gateway.key";
        return forbidden(
            "host_not_allowed",
            format!("the gateway does not answer to the name {}; {remedy}", quoted(&host)),
        );
    }
    let Some(origin) = text("origin") else { return Ok(()) };
    // A proxy may have changed `Host`, and no page can set the other two headers.
    let is_own = text("sec-fetch-site").as_deref() == Some("same-origin")
        || ["host", "x-forwarded-host"].into_iter().filter_map(text).any(|host| is_origin_of(&origin, &host));
    if is_own || is_listed(&origin, &settings.allow_origins) {
        return Ok(());
    }
    let remedy = "add it to gateway.allow_origins, or set gateway.key";
    forbidden(
        "origin_not_allowed",
        format!("pages of {} may not call the gateway; {remedy}", quoted(&origin)),
    )
}

fn is_listed(name: &str, list: &[String]) -> bool {
    list.iter().any(|entry| entry == "*" || entry == name)
}

fn is_own_host(host: &str, allowed: &[String]) -> bool {
    let authority = host.parse::<Authority>().ok();
    let name = authority.as_ref().map_or(host, Authority::host).trim_end_matches('.');
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || !name.contains('.')
        || PRIVATE.iter().any(|ending| name.ends_with(ending))
        || is_listed(name, allowed)
}

fn is_origin_of(origin: &str, host: &str) -> bool {
    let Some((scheme, own)) = origin.split_once("://") else { return false };
    let usual_port = if scheme == "https" { ":443" } else { ":80" };
    own.trim_end_matches(usual_port) == host.trim_end_matches(usual_port)
}
