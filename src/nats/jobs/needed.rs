//! The audio objects that queued jobs name, which must not be deleted.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use whisperq_client::nats::jetstream::{JetStream, Size};
use whisperq_protocol::names;

use crate::nats::headers::header;
use crate::nats::message;

#[derive(Default)]
pub struct NeededAudio {
    names: HashSet<String>,
    /// The jobs up to this sequence have been read.
    read_until: u64,
}

impl NeededAudio {
    /// Adds the objects of the jobs that have been queued since the last call.
    pub async fn refresh(&mut self, jetstream: &JetStream, prefix: &str) -> Result<()> {
        let stream = names::jobs_stream(prefix);
        let before = jetstream.state(&stream).await?;
        // A stream that was recreated counts from the start again.
        let read_until = Some(self.read_until).filter(|until| *until <= before.last_sequence).unwrap_or(0);
        let sequences = before.first_sequence.max(read_until + 1)..=before.last_sequence;
        let mut jobs = jetstream.walk(&stream, ">", sequences, Size::Any);
        let mut count = 0;
        while let Some(job) = jobs.try_next().await? {
            let read =
                move || message::objects_named(job.payload, header(Some(&job.headers), names::OPTIONS));
            self.names.extend(tokio::task::spawn_blocking(read).await?.into_iter().map(|object| object.name));
            count += 1;
        }
        if read_until == 0 {
            let after = jetstream.state(&stream).await?;
            let arrived = after.last_sequence.saturating_sub(before.last_sequence);
            ensure!(count + arrived >= after.messages, "a replica of {stream} is behind");
        }
        self.read_until = before.last_sequence;
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }
}
