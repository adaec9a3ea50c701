//! The `[gateway]` settings.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use whisperq_client::settings::{Reader, secret};
use whisperq_protocol::Error;
use whisperq_protocol::field::Field;

#[derive(Clone)]
pub struct Gateway {
    pub listen: Option<SocketAddr>,
    pub key: Option<String>,
    pub max_upload_bytes: usize,
    /// As browsers write them, or only `*`.
    pub allow_origins: Vec<String>,
    /// In lower case and without ports, or `*`.
    pub allow_hosts: Vec<String>,
    pub max_requests: usize,
    pub max_streams: usize,
    pub busy_wait: Duration,
    pub header_timeout: Duration,
    pub upload_timeout: Duration,
    pub timeout: Duration,
}

impl Gateway {
    pub(super) fn read(read: &mut Reader) -> Result<Self> {
        Ok(Self {
            listen: read.address("gateway.listen")?,
            key: secret(read, "gateway.key")?.map(|key| key.trim().to_owned()),
            max_upload_bytes: read.size("gateway.max_upload_bytes")?,
            max_requests: read.whole("gateway.max_requests", 1..=100_000)?,
            max_streams: read.whole("gateway.max_streams", 0..=1_000_000)?,
            allow_origins: read.with("gateway.allow_origins", origins)?,
            allow_hosts: read.with("gateway.allow_hosts", hosts)?,
            busy_wait: read.duration("gateway.busy_wait_s", 0.0)?,
            header_timeout: read.duration("gateway.header_timeout_s", 0.001)?,
            upload_timeout: read.duration("gateway.upload_timeout_s", 0.001)?,
            timeout: read.duration("gateway.timeout_s", 0.001)?,
        })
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

/// As a browser sends them: without a path, and without the scheme's own port.
fn origins(field: Field) -> Result<Vec<String>, Error> {
    let wrong = || field.wrong("\"*\" or a list of origins such as \"https://app.example.com\"");
    let texts = field.value.texts().ok_or_else(wrong)?;
    if texts.iter().any(|text| text.trim() == "*") {
        return Ok(vec!["*".into()]);
    }
    let origin = |text: &str| {
        let url = reqwest::Url::parse(text).ok().filter(|url| matches!(url.path(), "" | "/"))?;
        let host = url.host_str().filter(|host| !host.contains('*'))?;
        Some(format!(
            "{}://{host}{}",
            url.scheme(),
            url.port().map_or(String::new(), |port| format!(":{port}"))
        ))
    };
    texts.into_iter().map(|text| origin(text).ok_or_else(wrong)).collect()
}

/// An address as a browser shows it is taken too.
fn hosts(field: Field) -> Result<Vec<String>, Error> {
    let wrong = || field.wrong("\"*\" or a list of names such as \"stt.example.com\"");
    let host = |text: &str| {
        if text.trim() == "*" {
            return Some("*".to_owned());
        }
        let url = reqwest::Url::parse(&format!("http://{}", text.trim().rsplit("://").next()?)).ok()?;
        Some(url.host_str().filter(|host| !host.contains('*'))?.trim_end_matches('.').to_owned())
    };
    field.value.texts().ok_or_else(wrong)?.into_iter().map(|text| host(text).ok_or_else(wrong)).collect()
}
