//! Credentials and TLS files. These types have no `Debug`, and no message here quotes a value.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use whisperq_settings::{Layers, parse, secret};

#[derive(Clone, Default)]
pub struct Access {
    pub login: Option<Login>,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub tls_first: bool,
}

#[derive(Clone)]
pub enum Login {
    Password {
        user: String,
        password: String,
    },
    Token(String),
    Nkey(String),
    /// The content of a .creds file.
    Creds(String),
}

/// The keys of `[nats]` that make an `Access`. The `_file` fields hold their files' content.
#[derive(Deserialize)]
struct Keys {
    #[serde(deserialize_with = "secret::text")]
    user: Option<String>,
    #[serde(deserialize_with = "secret::text")]
    password: Option<String>,
    #[serde(deserialize_with = "secret::content")]
    password_file: Option<String>,
    #[serde(deserialize_with = "secret::text")]
    token: Option<String>,
    #[serde(deserialize_with = "secret::content")]
    token_file: Option<String>,
    #[serde(deserialize_with = "secret::text")]
    nkey: Option<String>,
    #[serde(deserialize_with = "secret::content")]
    nkey_file: Option<String>,
    #[serde(deserialize_with = "secret::content")]
    creds_file: Option<String>,
    #[serde(deserialize_with = "secret::path")]
    tls_ca: Option<PathBuf>,
    #[serde(deserialize_with = "secret::path")]
    tls_cert: Option<PathBuf>,
    #[serde(deserialize_with = "secret::path")]
    tls_key: Option<PathBuf>,
    #[serde(deserialize_with = "parse::boolean")]
    tls_first: bool,
}

impl Access {
    pub(super) fn read(layers: &Layers) -> Result<Self> {
        let keys: Keys = layers.section("nats")?;
        let password = match (keys.user, secret::either("nats.password", keys.password, keys.password_file)?)
        {
            (Some(user), password) => Some(Login::Password { user, password: password.unwrap_or_default() }),
            (None, Some(_)) => bail!("the setting `nats.password` needs `nats.user`"),
            (None, None) => None,
        };
        let others = [
            secret::either("nats.token", keys.token, keys.token_file)?.map(Login::Token),
            secret::either("nats.nkey", keys.nkey, keys.nkey_file)?.map(Login::Nkey),
            keys.creds_file.map(|creds| Login::Creds(creds + "\n")),
        ];
        let mut logins = others.into_iter().flatten().chain(password);
        let login = logins.next();
        ensure!(
            logins.next().is_none(),
            "set only one of `nats.user`, `nats.token`, `nats.nkey` and `nats.creds_file`"
        );
        ensure!(
            keys.tls_cert.is_some() == keys.tls_key.is_some(),
            "the settings `nats.tls_cert` and `nats.tls_key` go together"
        );
        Ok(Self {
            login,
            ca: keys.tls_ca,
            identity: keys.tls_cert.zip(keys.tls_key),
            tls_first: keys.tls_first,
        })
    }
}
