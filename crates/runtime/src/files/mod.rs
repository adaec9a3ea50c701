//! One request from admission to answer.
//!
//! `open` makes recordings of its audio and `demand` estimates their cost. `reader` decodes each recording, `driver` runs
//! its session against the engine, and `reply` writes the result. `references` reads the known speakers.

mod call;
mod demand;
mod driver;
mod open;
mod reader;
mod references;
mod reply;
mod timeout;

use std::time::Duration;

use futures_util::future::join_all;
use tracing::{Instrument, info_span};
use whisperq_audio::Recording;
use whisperq_core::schedule::Class;
use whisperq_protocol::{Answer, Error, Options, Priority, Results};

use crate::pipeline::{INSTANCE, Pipeline};
use crate::runner::Admission;
pub use call::{Call, Input, ObjectStore, Reserve};
use driver::Driver;
use open::{Opener, is_busy};
use reply::Replier;
use timeout::Timeout;

impl Pipeline {
    /// The options that a request begins with. A job has no deadline but its own.
    pub fn defaults(&self, class: Class) -> Options {
        let mut defaults = self.settings.defaults.clone();
        if class == Class::Job {
            defaults.timeout_ms = None;
            defaults.accept_object = Some(true);
        }
        defaults
    }

    pub fn priority(&self, given: Option<Priority>) -> Priority {
        given.or(self.settings.defaults.priority).unwrap_or_default()
    }

    /// How long after its arrival a call must begin.
    pub fn max_wait(&self, call: &Call) -> Option<Duration> {
        Timeout::new(call, &self.settings).max_wait()
    }

    /// `admission` is the call's place in the queue, from `Runner::admit`.
    pub async fn answer(&self, admission: Admission, mut call: Call<'_>) -> Result<Answer, Error> {
        let timeout = Timeout::new(&call, &self.settings);
        // A job that is past its deadline must end in a time-out, and not be given back for ever.
        if let Some(left) = timeout.max_wait().and_then(|wait| wait.checked_sub(call.arrived.elapsed())) {
            self.runner.check_wait(call.priority, call.class, left)?;
        }
        let inputs = std::mem::take(&mut call.inputs);
        let mut warnings = std::mem::take(&mut call.warnings);
        let call = &call;
        let limit = self.settings.max_items;
        if inputs.len() > limit {
            let count = inputs.len();
            return Err(Error::too_large(format!(
                "`items` has {count} entries and limits.max_items is {limit}"
            )));
        }
        self.load_models_for(&call.options).await?;
        // Read before the models, since models that arrive in between do no harm then.
        let has_more = self.has_more_models_for(&call.options);
        let mut session = self.session_settings(&call.options, &mut warnings)?;
        session.routes.has_more = has_more;
        let speakers = self.speaker_settings(
            &call.options,
            call.options.splits(),
            call.priority,
            &admission,
            call.store,
        );
        let speakers = timeout.limit(None, speakers).await??;

        let permits = &self.decode_permits.for_request(call.priority);
        let opener = Opener::new(self, &call.options, call.priority, call.is_list, permits);
        let opening = join_all(inputs.into_iter().map(|input| opener.open(input)));
        let opened = timeout.limit(None, opening.instrument(info_span!("open"))).await?;
        // An item must not fail for good where another try would serve it.
        if let Some(busy) =
            opened.iter().filter_map(|opened| opened.as_ref().err()).find(|error| is_busy(error))
        {
            return Err(busy.clone());
        }
        let audio_s = {
            let recordings: Vec<_> = opened.iter().flatten().collect();
            if !recordings.is_empty() {
                admission.size(demand::estimate(self, &recordings, &session, timeout))?;
            }
            demand::audio_seconds(&recordings)
        };

        let driver = &Driver::new(self, &call.options, session, &admission, permits);
        let replier = &Replier::new(call, speakers, permits);
        let transcribe = |(index, recording): (usize, Result<Recording, Error>)| async move {
            let reply = replier.transcribe(driver, call.is_list.then_some(index), recording?);
            timeout.limit(Some(audio_s), reply).await?
        };
        let mut replies = join_all(opened.into_iter().enumerate().map(transcribe)).await;
        if !call.is_list {
            let mut reply = replies.remove(0)?;
            reply.warnings.splice(..0, warnings);
            return Ok(Answer::Reply(reply.into()));
        }
        let first_model = replies.iter().flatten().map(|reply| reply.model.clone()).next();
        let entries = replies.into_iter().map(|reply| match reply {
            Ok(reply) => Answer::Reply(reply.into()),
            Err(error) => Answer::failure(&call.id, error),
        });
        Ok(Answer::Results(Results {
            id: call.id.clone(),
            results: entries.collect(),
            warnings,
            model: first_model.unwrap_or_else(|| driver.routes().route(None).name.clone()),
            worker: INSTANCE.clone(),
        }))
    }
}
