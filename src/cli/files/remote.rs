//! A pool, as the commands call it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use whisperq_client::{Client, Error, Options};
use whisperq_protocol::{ErrorCode, Progress, Reply};

use super::backend::Backend;
use super::inputs::Input;
use super::pace::Pace;
use crate::cli::common::terminal::report;
use crate::settings::Settings;

/// A file whose worker or server has gone is sent again for this long, with these pauses.
const OUTAGE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(1);
/// A file that workers have begun this often is given up, since it may be what makes them fail.
const MAX_RUNS: usize = 4;
/// After `--timeout`, the worker's own `timeout` error has this long to arrive.
const GRACE: Duration = Duration::from_secs(2);
/// For fewer files, counting the workers takes more time than it saves.
const FEW_FILES: usize = 8;
/// The files in flight for a pool whose workers were not counted.
const USUAL_ROOM: usize = 32;

pub struct Remote {
    pub client: Client,
    /// When a worker last said anything of any file.
    last_progress: Cell<Option<Instant>>,
    /// Whether the user has been told of an outage since then.
    has_warned: Cell<bool>,
}

impl Remote {
    pub async fn connect(settings: &Settings, timeout: Option<Duration>) -> Result<Self> {
        let mut pool = settings.pool.clone();
        pool.limits.request_timeout = timeout.map_or(pool.limits.request_timeout, |_| GRACE);
        let client =
            Client::with_settings(&pool, false).await?.retry_busy_for(timeout.unwrap_or(Duration::MAX));
        Ok(Self {
            client: if timeout.is_some() { client } else { client.keep_alive() },
            last_progress: None.into(),
            has_warned: false.into(),
        })
    }

    pub async fn pace(&self, files: usize, timeout: Option<Duration>) -> Pace {
        let workers =
            if files > FEW_FILES { self.client.workers().await.unwrap_or_default() } else { Vec::new() };
        // Half of each queue is left to other callers.
        let room = workers.iter().map(|worker| (worker.max_depth as usize / 2).max(2)).sum();
        Pace::new(workers.len().max(1), if workers.is_empty() { USUAL_ROOM } else { room }, timeout)
    }
}

impl Backend for Remote {
    const ADVICE: &str = "; or add --local to transcribe in this process";

    async fn transcribe_input(
        &self,
        input: &Input,
        options: &Options,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Result<Reply>> {
        let max_wait = options.timeout().unwrap_or(OUTAGE);
        let mut outage_began = None;
        let mut runs = 0;
        loop {
            let file = match input.open().await {
                Ok(file) => file,
                Err(error) => return Ok(Err(error.into())),
            };
            let mut has_run = false;
            let on_progress = |progress| {
                has_run = true;
                self.has_warned.set(false);
                self.last_progress.set(Some(Instant::now()));
                on_progress(progress);
            };
            let error = match self.client.transcribe_with_progress(file, options, on_progress).await {
                Ok(reply) => return Ok(Ok(reply)),
                Err(error) => error,
            };
            if has_run {
                outage_began = None;
                runs += 1;
            }
            let is_unavailable = matches!(error, Error::Unavailable(_));
            let is_worth_another_try = self.last_progress.get().is_some_and(|at| match &error {
                // This run's own files are what fills the pool.
                Error::Refused(refusal) if refusal.code == ErrorCode::Busy => at.elapsed() < max_wait,
                Error::Refused(refusal) => refusal.code == ErrorCode::Internal && has_run,
                _ => is_unavailable && outage_began.get_or_insert_with(Instant::now).elapsed() < max_wait,
            });
            if is_worth_another_try && runs < MAX_RUNS && input.can_be_read_again() {
                if is_unavailable && !self.has_warned.replace(true) {
                    report(format_args!("whisperq: warning: {error}; trying again"));
                }
                tokio::time::sleep(PAUSE).await;
            } else if is_unavailable && self.client.workers().await.unwrap_or_default().is_empty() {
                return Err(error.into());
            } else {
                return Ok(Err(error.into()));
            }
        }
    }
}
