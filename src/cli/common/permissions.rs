//! Turns a subject that the NATS server refuses into an error.

use anyhow::{Result, anyhow};
use tokio::sync::broadcast::error::RecvError;
use whisperq_client::Client;

/// Ends the work when the server refuses it a subject, which the work itself would see only as a time-out.
pub async fn permitted<T>(
    client: &Client,
    is_needed: impl Fn(&str) -> bool,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut refusals = client.refusals();
    let refusal = async {
        loop {
            match refusals.recv().await {
                Ok(subject) if is_needed(&subject) => return subject,
                Err(RecvError::Closed) => return std::future::pending().await,
                _ => {}
            }
        }
    };
    tokio::select! {
        biased;
        subject = refusal => Err(anyhow!(
            "the NATS user lacks permission for the subject {subject}; config/nats-server.conf has what each kind of user needs"
        )),
        outcome = work => outcome,
    }
}
