//! A recording's progress messages and its reply.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use whisperq_audio::Recording;
use whisperq_core::speakers;
use whisperq_core::transcript::Transcript;
use whisperq_protocol::{Chunk, Error, Progress, Reply, rounded};

use super::call::Call;
use super::driver::{Driver, Summary};
use crate::pipeline::{INSTANCE, Permits};

/// Serves all the recordings of one request.
pub struct Replier<'a> {
    call: &'a Call<'a>,
    speakers: Option<speakers::Settings>,
    permits: &'a Permits,
    /// How many progress messages have been sent.
    reports: AtomicU64,
}

impl<'a> Replier<'a> {
    pub fn new(call: &'a Call, speakers: Option<speakers::Settings>, permits: &'a Permits) -> Self {
        Self { call, speakers, permits, reports: 0.into() }
    }

    pub async fn transcribe(
        &self,
        driver: &Driver<'_>,
        item: Option<usize>,
        recording: Recording,
    ) -> Result<Reply, Error> {
        let mut transcript = Transcript::new(&self.call.options);
        self.report(item, 0.0, recording.duration(), Vec::new());
        let running = driver.run(recording, |event, duration| {
            self.report(item, event.until, duration, transcript.add(event))
        });
        let (summary, warnings) = running.await?;
        if let Some(settings) = self.speakers.clone() {
            let finding = self.permits.run(move || {
                transcript.find_speakers(&settings);
                Ok(transcript)
            });
            transcript = finding.await?;
        } else if let Some(names @ [_, ..]) = self.call.options.speaker_names.as_deref() {
            transcript.name_channels(names);
        }
        Ok(self.reply(summary, warnings, transcript))
    }

    fn report(&self, item: Option<usize>, done_s: f64, duration: f64, chunks: Vec<Chunk>) {
        let Some(progress) = &self.call.progress else { return };
        let seq = self.reports.fetch_add(1, Ordering::Relaxed) + 1;
        let _ =
            progress.send(Progress::new(&self.call.id, seq, item, done_s, duration, self.if_wanted(chunks)));
    }

    fn if_wanted(&self, chunks: Vec<Chunk>) -> Vec<Chunk> {
        if self.call.options.return_timestamps == Some(true) { chunks } else { Vec::new() }
    }

    fn reply(
        &self,
        Summary { duration, routes, language, language_probability, entered }: Summary,
        warnings: Vec<String>,
        transcript: Transcript,
    ) -> Reply {
        let Call { arrived, ref options, .. } = *self.call;
        let now = Instant::now();
        let started = entered.map_or(now, |entered| entered.at);
        let ms = |from: Instant, to: Instant| (to - from).as_millis() as u64;
        let mut reply = Reply::default();
        reply.id = self.call.id.clone();
        reply.text = transcript.text();
        let language = if reply.text.is_empty() {
            options.given_language()
        } else {
            language.or(transcript.languages().next())
        };
        reply.language = language.map(|language| language.code().to_owned());
        reply.language_probability = language.and(language_probability).map(rounded);
        reply.duration = rounded(duration);
        reply.chunks = self.if_wanted(transcript.chunks());
        reply.words = (options.word_timestamps == Some(true)).then(|| transcript.words());
        reply.turns = self.speakers.is_some().then(|| transcript.turns());
        reply.speakers = self.speakers.is_some().then(|| transcript.speakers());
        reply.paragraphs = (options.paragraphs == Some(true)).then(|| transcript.paragraphs());
        reply.subtitles = options.subtitles.map(|format| {
            transcript.subtitles(format, options.subtitle_options.unwrap_or_default(), duration)
        });
        let writers: BTreeMap<_, _> = (transcript.languages().chain(language))
            .map(|language| routes.route(Some(language)))
            .map(|route| (route.template.model, &route.warnings))
            .collect();
        reply.warnings =
            writers.into_values().flatten().cloned().chain(warnings).chain(transcript.warnings()).collect();
        reply.skipped = transcript.skipped();
        reply.model = routes.route(language).name.clone();
        reply.worker = INSTANCE.clone();
        reply.batch_size = entered.map_or(0, |entered| entered.batch_size);
        reply.timings.queue_ms = ms(arrived, started);
        reply.timings.inference_ms = ms(started, now);
        reply.timings.total_ms = ms(arrived, now);
        reply
    }
}
