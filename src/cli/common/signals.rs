//! SIGTERM and Ctrl-C.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A command was ended by the signal of this number.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted(pub i32);

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) -> Interrupted {
        tokio::select! {
            _ = self.terminate.recv() => Interrupted(libc::SIGTERM),
            _ = self.interrupt.recv() => Interrupted(libc::SIGINT),
        }
    }
}

/// The first signal cancels the first token, to stop; the next cuts the grace period short.
pub fn stop_and_abandon() -> Result<(CancellationToken, CancellationToken)> {
    let stop = CancellationToken::new();
    let abandon = CancellationToken::new();
    let mut signals = Signals::new()?;
    let tokens = [stop.clone(), abandon.clone()];
    tokio::spawn(async move {
        for token in tokens {
            signals.next().await;
            token.cancel();
        }
    });
    Ok((stop, abandon))
}

/// A signal drops the work.
pub async fn interruptible(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut signals = Signals::new()?;
    tokio::select! {
        outcome = work => outcome,
        interrupted = signals.next() => Err(interrupted.into()),
    }
}
