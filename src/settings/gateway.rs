//! The `[gateway]` settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde::{Deserialize, Deserializer};
use whisperq_settings::{Layers, parse, secret};

use super::UrlRule;

#[derive(Clone, Deserialize)]
pub struct Gateway {
    #[serde(deserialize_with = "parse::address_or_off")]
    pub listen: Option<SocketAddr>,
    /// From `key` or `key_file`.
    #[serde(deserialize_with = "secret::text")]
    pub key: Option<String>,
    #[serde(deserialize_with = "secret::content")]
    key_file: Option<String>,
    #[serde(deserialize_with = "path")]
    pub keys_file: Option<PathBuf>,
    #[serde(deserialize_with = "url_rules")]
    pub allow_urls: Vec<UrlRule>,
    /// From `callback_secret` or `callback_secret_file`.
    #[serde(deserialize_with = "secret::text")]
    callback_secret: Option<String>,
    #[serde(deserialize_with = "secret::content")]
    callback_secret_file: Option<String>,
    #[serde(deserialize_with = "parse::size")]
    pub max_upload_bytes: usize,
    #[serde(deserialize_with = "origins")]
    pub allow_origins: Vec<String>,
    #[serde(deserialize_with = "hosts")]
    pub allow_hosts: Vec<String>,
    #[serde(deserialize_with = "parse::whole::<_, 1, 100_000>")]
    pub max_requests: usize,
    #[serde(deserialize_with = "parse::whole::<_, 0, 1_000_000>")]
    pub max_streams: usize,
    #[serde(rename = "busy_wait_s", deserialize_with = "parse::seconds::<_, 0>")]
    pub busy_wait: Duration,
    #[serde(rename = "header_timeout_s", deserialize_with = "parse::seconds::<_, 1>")]
    pub header_timeout: Duration,
    #[serde(rename = "upload_timeout_s", deserialize_with = "parse::seconds::<_, 1>")]
    pub upload_timeout: Duration,
    #[serde(rename = "timeout_s", deserialize_with = "parse::seconds::<_, 1>")]
    pub timeout: Duration,
}

impl Gateway {
    pub(super) fn read(layers: &Layers) -> Result<Self> {
        let gateway: Self = layers.section("gateway")?;
        let key = secret::either("gateway.key", gateway.key, gateway.key_file)?;
        let callback_secret =
            secret::either("gateway.callback_secret", gateway.callback_secret, gateway.callback_secret_file)?;
        Ok(Self {
            key: key.map(|key| key.trim().to_owned()),
            key_file: None,
            callback_secret,
            callback_secret_file: None,
            ..gateway
        })
    }

    /// Whether callers need a key.
    pub fn has_keys(&self) -> bool {
        self.key.is_some() || self.keys_file.is_some()
    }

    /// The bytes that callbacks are signed with.
    pub fn signing_key(&self) -> Result<Option<Vec<u8>>> {
        let Some(secret) = &self.callback_secret else { return Ok(None) };
        let encoded = secret.trim().strip_prefix("whsec_").map(|text| text.trim_end_matches('='));
        let key =
            encoded.and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok()).filter(|key| !key.is_empty());
        let wrong = "`gateway.callback_secret` must be whsec_ and then base64; make one with: echo whsec_$(openssl rand -base64 32)";
        key.map(Some).context(wrong)
    }

    /// An empty key would let everybody in, and one that no header can carry nobody.
    pub fn check_key(&self) -> Result<()> {
        let Some(key) = &self.key else { return Ok(()) };
        ensure!(!key.is_empty(), "the key in `gateway.key` or `gateway.key_file` is empty");
        ensure!(
            key.chars().all(|letter| letter.is_ascii() && !letter.is_control()),
            "the key in `gateway.key` or `gateway.key_file` must be one line of ASCII, or no caller could send it"
        );
        Ok(())
    }
}

fn path<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    Ok(Some(parse::text(input)?).filter(|path| !path.is_empty()).map(|path| whisperq_hub::expanded(&path)))
}

fn url_rules<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<UrlRule>, D::Error> {
    parse::with(input, |field| {
        let rules = field.value.texts().and_then(|texts| texts.into_iter().map(UrlRule::parse).collect());
        // The value is not quoted, since a URL may hold a secret.
        rules.ok_or_else(|| {
            let expected =
                "\"*\" or a list of URLs such as \"https://*.example.com/calls/\", without a user or a query";
            whisperq_protocol::Error::bad_request(format!("`{}` must be {expected}", field.name))
        })
    })
}

/// Only `*`, or origins as a browser sends them: without a path or the scheme's default port.
fn origins<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let origin = |text: &str| {
        let url = reqwest::Url::parse(text).ok().filter(|url| matches!(url.path(), "" | "/"))?;
        let host = url.host_str().filter(|host| !host.contains('*'))?;
        let port = url.port().map_or(String::new(), |port| format!(":{port}"));
        Some(format!("{}://{host}{port}", url.scheme()))
    };
    parse::with(input, |field| {
        let origins = match field.value.texts() {
            Some(texts) if texts.iter().any(|text| text.trim() == "*") => Some(vec!["*".into()]),
            texts => texts.and_then(|texts| texts.into_iter().map(origin).collect()),
        };
        origins.ok_or_else(|| field.wrong("\"*\" or a list of origins such as \"https://app.example.com\""))
    })
}

/// Host names in lower case and without ports, or `*`. A URL copied from a browser gives its host.
fn hosts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let host = |text: &str| {
        if text.trim() == "*" {
            return Some("*".to_owned());
        }
        let url = reqwest::Url::parse(&format!("http://{}", text.trim().rsplit("://").next()?)).ok()?;
        Some(url.host_str().filter(|host| !host.contains('*'))?.trim_end_matches('.').to_owned())
    };
    parse::with(input, |field| {
        let hosts = field.value.texts().and_then(|texts| texts.into_iter().map(host).collect());
        hosts.ok_or_else(|| field.wrong("\"*\" or a list of names such as \"stt.example.com\""))
    })
}
