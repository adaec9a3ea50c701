//! One recording's way through the engine: a few windows at a time, joined in order.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::runner::Outcome;
use super::{Admission, Pipeline};
use crate::audio::{Piece, Recording};
use crate::engine::Window;
use crate::model::Model;
use crate::protocol::language::Language;
use crate::protocol::options::{Options, Task};
use crate::protocol::{Error, Reply, Timings};
use crate::transcript::{Transcript, rounded};

/// What the recordings of one request share.
pub struct Clip<'a> {
    pipeline: &'a Pipeline,
    admission: &'a Admission,
    arrived: Instant,
    /// Every window's settings, without samples.
    template: Window,
    ahead: Arc<Semaphore>,
}

type Placed = (Piece, OwnedSemaphorePermit);

/// What is known of a recording only when all of it has been decoded.
#[derive(Default)]
struct Ending {
    duration: f64,
    warnings: Vec<String>,
}

/// A recording's results so far.
#[derive(Default)]
struct Collected {
    transcript: Transcript,
    language: Option<Language>,
    /// When the first window entered the engine, and in a batch of how many.
    first: Option<(Instant, usize)>,
}

impl<'a> Clip<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        admission: &'a Admission,
        options: &Options,
        arrived: Instant,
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
        let template = Window {
            samples: Vec::new(),
            languages: languages(model, options)?,
            task: options.task,
            prompt,
            temperature: options.temperature,
            timestamps: options.return_timestamps,
        };
        Ok(Self {
            pipeline,
            admission,
            arrived,
            template,
            ahead: Semaphore::new(pipeline.windows_ahead()).into(),
        })
    }

    pub async fn transcribe(&self, id: &str, recording: Recording) -> Result<Reply, Error> {
        let mut collected = Collected { language: self.template.language(), ..Collected::default() };
        let mut ending = Ending::default();
        let mut pieces = self.pieces(recording, &mut ending);
        // The language is detected once, so windows go one by one until one has speech.
        while collected.language.is_none()
            && let Some(piece) = pieces.next().await
        {
            collected.add(self.hear(piece, None).await?);
        }
        let language = collected.language;
        let mut heard = pieces
            .map(move |piece| self.hear(piece, language))
            .buffered(4 * self.pipeline.windows_ahead())
            .boxed();
        while let Some(outcomes) = heard.next().await {
            collected.add(outcomes?);
        }
        drop(heard);
        Ok(self.reply(id, collected, ending))
    }

    /// Decodes only as fast as the request has places for windows.
    fn pieces<'s>(
        &'s self,
        recording: Recording,
        ending: &'s mut Ending,
    ) -> BoxStream<'s, Result<Placed, Error>> {
        let pieces = stream::try_unfold((recording, ending), move |(mut recording, ending)| async move {
            let place = self.ahead.clone().acquire_owned().await.expect("the semaphore is never closed");
            let (piece, recording) =
                self.pipeline.blocking(move || Ok((recording.next()?, recording))).await?;
            *ending = Ending { duration: recording.duration(), warnings: recording.warnings() };
            Ok(piece.map(|piece| ((piece, place), (recording, ending))))
        });
        pieces.fuse().boxed()
    }

    /// Returns an outcome for each pass, with its offset. Where the model stops early, the rest of
    /// the window goes back into the lane.
    async fn hear(
        &self,
        piece: Result<Placed, Error>,
        mut language: Option<Language>,
    ) -> Result<Vec<(usize, Outcome)>, Error> {
        let (Piece { mut offset, mut samples }, _place) = piece?;
        let mut outcomes = Vec::new();
        while !samples.is_empty() {
            let languages =
                language.map_or_else(|| self.template.languages.clone(), |language| vec![language]);
            let window = Arc::new(Window { samples, languages, ..self.template.clone() });
            let outcome = self.admission.submit(window.clone()).await?;
            let resume_at = outcome.heard.resume_at;
            language = Some(outcome.heard.language);
            outcomes.push((offset, outcome));
            let Some(at) = resume_at else { break };
            offset += at;
            samples = window.samples[at..].to_vec();
        }
        Ok(outcomes)
    }

    fn reply(&self, id: &str, collected: Collected, Ending { duration, mut warnings }: Ending) -> Reply {
        let now = Instant::now();
        let (started, batch_size) = collected.first.unwrap_or((now, 0));
        let ms = |from: Instant, to: Instant| (to - from).as_millis() as u64;
        let (text, chunks, doubts) = collected.transcript.finish();
        warnings.extend(doubts);
        Reply {
            id: id.to_owned(),
            text,
            language: collected.language.map(|language| language.code().to_owned()),
            duration: rounded(duration),
            chunks: if self.template.timestamps { chunks } else { Vec::new() },
            warnings,
            model: self.pipeline.model.name.clone(),
            worker: self.pipeline.worker.clone(),
            batch_size,
            timings: Timings {
                queue_ms: ms(self.arrived, started),
                inference_ms: ms(started, now),
                total_ms: ms(self.arrived, now),
            },
        }
    }
}

impl Collected {
    fn add(&mut self, outcomes: Vec<(usize, Outcome)>) {
        for (offset, Outcome { heard, started, batch_size }) in outcomes {
            self.first.get_or_insert((started, batch_size));
            if !heard.segments.is_empty() {
                self.language.get_or_insert(heard.language);
            }
            self.transcript.push(offset, &heard);
        }
    }
}

/// The languages to choose among, as `Window` takes them.
pub fn languages(model: &Model, options: &Options) -> Result<Vec<Language>, Error> {
    let special = &model.vocab.special;
    if options.task == Task::Translate && !special.multilingual {
        return Err(Error::bad_request(format!(
            "`task` is translate, but the model {} knows only English",
            model.name
        )));
    }
    let asked = options.language.map_or_else(|| options.languages.clone(), |language| vec![language]);
    let known: Vec<Language> =
        asked.iter().copied().filter(|language| special.language(*language).is_some()).collect();
    match asked.first() {
        Some(language) if known.is_empty() => Err(Error::bad_request(format!(
            "the model {} does not know the language {:?}",
            model.name,
            language.code()
        ))),
        _ => Ok(known),
    }
}
