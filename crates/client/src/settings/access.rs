//! Credentials and TLS files. These types have no `Debug`, and no message here quotes a value.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::read::Reader;
use whisperq_protocol::Error;
use whisperq_protocol::value::Value;

#[derive(Clone)]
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

impl Access {
    pub(super) fn read(read: &mut Reader) -> Result<Self> {
        let password = match (text(read, "nats.user")?, secret(read, "nats.password")?) {
            (Some(user), password) => Some(Login::Password { user, password: password.unwrap_or_default() }),
            (None, Some(_)) => bail!("the setting `nats.password` needs `nats.user`"),
            (None, None) => None,
        };
        let others = [
            secret(read, "nats.token")?.map(Login::Token),
            secret(read, "nats.nkey")?.map(Login::Nkey),
            content(read, "nats.creds_file")?.map(|creds| Login::Creds(creds + "\n")),
        ];
        let mut logins = others.into_iter().flatten().chain(password);
        let login = logins.next();
        ensure!(
            logins.next().is_none(),
            "set only one of `nats.user`, `nats.token`, `nats.nkey` and `nats.creds_file`"
        );
        let identity = match (path(read, "nats.tls_cert")?, path(read, "nats.tls_key")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => bail!("the settings `nats.tls_cert` and `nats.tls_key` go together"),
        };
        let tls_first = read.with("nats.tls_first", |field| field.boolean())?;
        Ok(Self { login, ca: path(read, "nats.tls_ca")?, identity, tls_first })
    }
}

fn text(read: &mut Reader, key: &str) -> Result<Option<String>> {
    read.with(key, |field| match field.value {
        Value::Text(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
        _ => Err(Error::bad_request(format!("`{key}` must be a string in quotes"))),
    })
}

/// The path is not quoted either, in case it is the secret, put there by mistake.
fn path(read: &mut Reader, key: &str) -> Result<Option<PathBuf>> {
    let Some(path) = text(read, key)? else { return Ok(None) };
    std::fs::metadata(&path).with_context(|| format!("cannot find the file that `{key}` names"))?;
    Ok(Some(path.into()))
}

fn content(read: &mut Reader, key: &str) -> Result<Option<String>> {
    let Some(path) = path(read, key)? else { return Ok(None) };
    let content =
        std::fs::read_to_string(path).with_context(|| format!("cannot read the file that `{key}` names"))?;
    Ok(Some(content.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()))
}

pub fn secret(read: &mut Reader, key: &str) -> Result<Option<String>> {
    match (text(read, key)?, content(read, &format!("{key}_file"))?) {
        (Some(_), Some(_)) => bail!("set only one of `{key}` and `{key}_file`"),
        (_, Some(content)) if content.trim().contains(['\r', '\n']) => {
            bail!("the file that `{key}_file` names has more than one line; it must hold only the secret")
        }
        (inline, from_file) => Ok(inline.or(from_file)),
    }
}
