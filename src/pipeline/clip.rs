//! One recording's way through the engine: a few windows at a time, joined in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{Instrument, info_span};

use super::hearing::{Hearing, Listener};
use super::language::{self, Votes};
use super::{Admission, Call, Pipeline};
use crate::audio::{Piece, Recording};
use crate::engine::Window;
use crate::protocol::language::Language;
use crate::protocol::options::{Options, Task};
use crate::protocol::{Chunk, Error, Progress, Reply, Timings, seconds};
use crate::transcript::{Transcript, rounded};

/// The windows of a recording longer than this give way to short work.
const BULK_S: f64 = 60.0;

/// What the recordings of one request share.
pub struct Clip<'a> {
    pipeline: &'a Pipeline,
    admission: &'a Admission,
    call: &'a Call,
    id: &'a str,
    options: &'a Options,
    /// Every window's settings, without samples.
    template: Window,
    ahead: Arc<Semaphore>,
    reports: AtomicU64,
}

/// What is known of a recording only when all of it has been decoded.
#[derive(Default)]
struct Ending {
    duration: f64,
    warnings: Vec<String>,
}

/// A recording's results so far.
struct Collected {
    item: Option<usize>,
    estimate: f64,
    transcript: Transcript,
    entered: Option<(Instant, usize)>,
}

impl<'a> Clip<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        admission: &'a Admission,
        call: &'a Call,
        id: &'a str,
        options: &'a Options,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let model = &pipeline.model;
        let mut prompt = model.vocab.encode(&options.prompt);
        let room = model.dims().context / 2 - 1;
        if prompt.len() > room {
            warnings
                .push(format!("the prompt has {} tokens, and only the last {room} were used", prompt.len()));
            prompt.drain(..prompt.len() - room);
        }
        if options.task == Task::Translate && model.dims().is_turbo() {
            warnings.push(format!(
                "`task` is translate, but {} is a turbo model, which was not trained to translate and answers in the language spoken",
                model.name
            ));
        }
        let align = options.word_timestamps || options.subtitles.is_some();
        let template = Window {
            samples: Arc::default(),
            spectrogram: None,
            languages: language::candidates(model, options)?,
            task: options.task,
            prompt,
            temperature: options.temperature,
            timestamps: options.return_timestamps || options.splits() || align,
            align,
            bulk: false,
        };
        let ahead = Semaphore::new(pipeline.windows_ahead()).into();
        Ok(Self { pipeline, admission, call, id, options, template, ahead, reports: AtomicU64::new(0) })
    }

    pub async fn transcribe(&self, item: Option<usize>, recording: Recording) -> Result<Reply, Error> {
        let (estimate, transcript) = (recording.duration(), Transcript::new(self.options.splits()));
        let (mut collected, mut ending) =
            (Collected { item, estimate, transcript, entered: None }, Ending::default());
        self.report(&collected, 0.0, Vec::new());
        let bulk = estimate > BULK_S;
        let mut pieces = self.pieces(recording, &mut ending);

        // Until the language is known, windows go one by one.
        let (mut votes, mut early) = (Votes::default(), Vec::new());
        while self.template.language().is_none()
            && !votes.is_settled()
            && let Some(placed) = pieces.next().await
        {
            let (piece, _place) = placed?;
            let mut hearing = self.hear(piece, None, bulk).await?;
            match hearing.passes.first() {
                Some((_, heard)) => votes.add(heard),
                None => hearing.piece.samples = Arc::default(),
            }
            if votes.leader().is_some() { early.push(hearing) } else { self.collect(&mut collected, hearing) }
        }
        let language = self.template.language().or(votes.leader());
        for mut hearing in early {
            if hearing.passes.iter().any(|(_, heard)| Some(heard.language) != language) {
                hearing =
                    Hearing { entered: hearing.entered, ..self.hear(hearing.piece, language, bulk).await? };
            }
            self.collect(&mut collected, hearing);
        }

        let hear = move |placed: Result<(Piece, OwnedSemaphorePermit), Error>| async move {
            let (piece, _place) = placed?;
            let mut hearing = self.hear(piece, language, bulk).await?;
            hearing.piece.samples = Arc::default();
            Ok::<_, Error>(hearing)
        };
        let mut hearings = pieces.map(hear).buffered(8 * self.pipeline.windows_ahead()).boxed();
        while let Some(hearing) = hearings.next().await {
            self.collect(&mut collected, hearing?);
        }
        drop(hearings);
        Ok(self.reply(collected, language, ending))
    }

    /// Decodes only as fast as the request has places for windows.
    fn pieces<'s>(
        &'s self,
        recording: Recording,
        ending: &'s mut Ending,
    ) -> BoxStream<'s, Result<(Piece, OwnedSemaphorePermit), Error>> {
        let pieces = stream::try_unfold((recording, ending), move |(mut recording, ending)| async move {
            if recording.is_spent() {
                *ending = Ending { duration: recording.duration(), warnings: recording.warnings().to_vec() };
                return Ok(None);
            }
            let place = self.ahead.clone().acquire_owned().await.expect("the semaphore is never closed");
            let decoding = self.pipeline.blocking(move || Ok((recording.next()?, recording)));
            let (piece, recording) = decoding.instrument(info_span!("decode")).await?;
            Ok(Some(((piece, place), (recording, ending))))
        });
        pieces.fuse().boxed()
    }

    async fn hear(&self, piece: Piece, language: Option<Language>, bulk: bool) -> Result<Hearing, Error> {
        let languages = language.map_or_else(|| self.template.languages.clone(), |language| vec![language]);
        let template = Window { languages, bulk, ..self.template.clone() };
        let detects_voice = self.pipeline.settings.audio.detect_voice;
        Listener { admission: self.admission, template, detects_voice }.hear(piece).await
    }

    fn collect(&self, collected: &mut Collected, Hearing { piece, passes, entered }: Hearing) {
        collected.entered = collected.entered.or(entered);
        let chunks = collected.transcript.push(&piece, &passes);
        let done = seconds(piece.settled);
        collected.estimate = if piece.is_last { done } else { collected.estimate.max(done) };
        self.report(collected, done, chunks);
    }

    fn report(&self, collected: &Collected, done: f64, chunks: Vec<Chunk>) {
        let Some(progress) = &self.call.progress else { return };
        let _ = progress.send(Progress {
            id: self.id.to_owned(),
            seq: self.reports.fetch_add(1, Ordering::Relaxed) + 1,
            item: collected.item,
            done_s: rounded(done),
            duration: Some(rounded(collected.estimate)),
            chunks: if self.options.return_timestamps { chunks } else { Vec::new() },
        });
    }

    fn reply(&self, collected: Collected, language: Option<Language>, ending: Ending) -> Reply {
        let (now, arrived, options) = (Instant::now(), self.call.arrived, self.options);
        let (Collected { transcript, entered, .. }, Ending { duration, warnings }) = (collected, ending);
        let (started, batch_size) = entered.unwrap_or((now, 0));
        let ms = |from: Instant, to: Instant| (to - from).as_millis() as u64;
        let text = transcript.text();
        let language = if text.is_empty() { options.language } else { language };
        Reply {
            id: self.id.to_owned(),
            text,
            language: language.map(|language| language.code().to_owned()),
            duration: rounded(duration),
            chunks: if options.return_timestamps { transcript.chunks() } else { Vec::new() },
            words: options.word_timestamps.then(|| transcript.words()),
            subtitles: options.subtitles.map(|format| transcript.subtitles(format, duration)),
            warnings: [warnings, transcript.warnings].concat(),
            model: self.pipeline.model.name.clone(),
            worker: self.pipeline.worker.clone(),
            batch_size,
            timings: Timings {
                queue_ms: ms(arrived, started),
                inference_ms: ms(started, now),
                total_ms: ms(arrived, now),
            },
        }
    }
}
