//! The keys in force, which follow `gateway.keys_file`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::RwLock;

use crate::settings;
use crate::settings::keys::{self, Key};

const POLL: Duration = Duration::from_secs(1);

pub struct Keyring {
    /// Everybody's, if callers need no key.
    anonymous: Option<Arc<Key>>,
    /// The hash of `gateway.key`.
    default: Option<String>,
    /// By hash, so that the time that a search takes tells nothing of a key.
    keys: RwLock<HashMap<String, Arc<Key>>>,
}

fn default_key(sha256: String) -> Key {
    Key { name: keys::DEFAULT.into(), sha256, ..Key::default() }
}

impl Keyring {
    pub fn start(settings: &settings::Gateway) -> Result<Arc<Self>> {
        settings.check_key()?;
        let keyring = Arc::new(Self {
            anonymous: (!settings.has_keys()).then(|| default_key(String::new()).into()),
            default: settings.key.as_deref().map(keys::digest),
            keys: RwLock::default(),
        });
        let text = settings.keys_file.as_deref().map(keys::read_text).transpose();
        let text = text
            .map_err(|error| anyhow::anyhow!("{error:#}; `whisperq keys add NAME` makes it"))?
            .unwrap_or_default();
        keyring.apply(&text).context("gateway.keys_file cannot be used")?;
        if let Some(path) = &settings.keys_file {
            tokio::spawn(keyring.clone().follow(path.clone(), text));
        }
        Ok(keyring)
    }

    pub fn find(&self, secret: &str) -> Option<Arc<Key>> {
        self.by_hash(&keys::digest(secret))
    }

    /// The key as it is now, unless it has been removed.
    pub fn by_hash(&self, sha256: &str) -> Option<Arc<Key>> {
        self.anonymous.clone().or_else(|| self.keys.read().get(sha256).cloned())
    }

    pub fn has_several(&self) -> bool {
        self.keys.read().len() > 1
    }

    fn apply(&self, text: &str) -> Result<()> {
        let keys = self.default.clone().map(default_key).into_iter().chain(keys::parse(text)?);
        *self.keys.write() = keys.map(|key| (key.sha256.clone(), key.into())).collect();
        Ok(())
    }

    /// A change counts once it has been seen twice, since a file that is half written may parse.
    async fn follow(self: Arc<Self>, path: PathBuf, text: String) {
        let mut handled = Ok(text);
        let mut previous = handled.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let seen = tokio::fs::read_to_string(&path).await.map_err(|error| error.to_string());
            if seen == previous && seen != handled {
                handled = seen.clone();
                match handled.clone().and_then(|text| self.apply(&text).map_err(|error| format!("{error:#}")))
                {
                    Ok(()) => tracing::info!(count = self.keys.read().len(), "read the keys"),
                    Err(cause) => {
                        tracing::warn!(cause, "gateway.keys_file cannot be used, so the last good keys stay")
                    }
                }
            }
            previous = seen;
        }
    }
}
