//! Models that are fetched and loaded only when a request first needs them.

use futures_util::future::{BoxFuture, FutureExt, Shared};

/// All who need the models wait for one attempt, and its outcome stands.
#[derive(Clone)]
pub struct Deferred(Shared<BoxFuture<'static, Result<(), String>>>);

impl Deferred {
    /// `load` may block.
    pub fn new(load: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> Self {
        let loading = async move {
            let loaded = tokio::task::spawn_blocking(load).await.map_err(Into::into).flatten();
            loaded.map_err(|error| format!("{error:#}"))
        };
        Self(loading.boxed().shared())
    }

    pub fn is_pending(&self) -> bool {
        self.0.peek().is_none()
    }

    pub fn has_failed(&self) -> bool {
        self.0.peek().is_some_and(Result::is_err)
    }

    pub async fn load(&self) -> Result<(), String> {
        self.0.clone().await
    }
}
