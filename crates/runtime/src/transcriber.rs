//! The public way to transcribe in this process.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use whisperq_api::{Error, LiveAudio, LiveEvents, LiveOptions, Transcribe, WorkerStatus, open_stream};
use whisperq_core::schedule::Class;
use whisperq_protocol::{Answer, ErrorCode, Options, Progress, Reply, names};
use whisperq_settings::{Layers, environment};

use crate::audio::Audio;
use crate::files::{Call, Input};
use crate::live::InProcess;
use crate::pipeline::{Loading, Pipeline, Settings};

/// A file waits this long at most before it asks again for room in the queue.
const MAX_PAUSE: Duration = Duration::from_secs(2);
const STREAM_WAIT: Duration = Duration::from_secs(600);
/// Like a job, a call has no deadline but its own.
const CLASS: Class = Class::Job;

/// Speech models that run in this process. It needs a Tokio runtime.
///
/// Clones share the models, and calls that run at the same time share batches, so give it many files at once.
/// Dropping the last clone blocks for the engine's current step, and for two seconds at most.
///
/// ```no_run
/// # use whisperq_protocol::Options;
/// # use whisperq_runtime::Transcriber;
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let transcriber = Transcriber::load().await?;
/// let mut options = Options::default();
/// options.word_timestamps = Some(true);
/// let reply = transcriber.transcribe("meeting.mp3", &options).await?;
/// println!("{}", reply.text);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Transcriber {
    pipeline: Arc<Pipeline>,
    retry_for: Option<Duration>,
}

/// The settings for a [`Transcriber`]. As for the `whisperq` command, `WHISPERQ_*` variables go over the file, and
/// what is set here goes over both.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TranscriberBuilder {
    file: Option<PathBuf>,
    values: Vec<(String, String)>,
    check_program: Option<PathBuf>,
}

/// Counts a call when it is dropped, so that one that is cancelled counts too.
struct Counted<'a> {
    pipeline: &'a Pipeline,
    began: Instant,
    /// The seconds of audio, if it has succeeded.
    outcome: Result<f64, ErrorCode>,
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.pipeline.count(self.began.elapsed(), self.outcome.unwrap_or(0.0), self.outcome.err());
    }
}

impl TranscriberBuilder {
    /// Sets `model.name`, such as `openai/whisper-base` or a folder.
    pub fn model(self, name: &str) -> Self {
        self.set("model.name", name)
    }

    /// Sets any key of `config/whisperq.toml`, such as `engine.threads`.
    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.values.push((key.to_owned(), value.to_string()));
        self
    }

    /// Reads a TOML file of settings.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// Names the `whisperq` command for the start-up check on a GPU, in place of the one on the `PATH`.
    pub fn check_program(self, path: impl Into<PathBuf>) -> Self {
        Self { check_program: Some(path.into()), ..self }
    }

    /// Downloads and converts the models if they are not in the cache, and loads them. A download shows a bar if standard
    /// error is a terminal. With the default models, Whisper is fetched only when a file first needs it or a stream opens.
    ///
    /// On a GPU, the start-up check runs a `whisperq` command from the `PATH`, built for that GPU. Without one, Parakeet
    /// falls back to the CPU and Whisper to whisper.cpp, with a warning. Setting `engine.kind` to `batched` skips the check.
    pub async fn load(self) -> Result<Transcriber, Error> {
        let layers =
            Layers::new(self.file.as_deref(), environment(), &self.values).map_err(Error::invalid)?;
        let settings = Settings::read(&layers).map_err(Error::invalid)?;
        // The check's verdict is remembered by the program's file, so the bare name would not do.
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let on_path = || {
            std::env::split_paths(&folders).map(|folder| folder.join("whisperq")).find(|path| path.is_file())
        };
        Transcriber::start(
            settings,
            Loading::WhenNeeded,
            self.check_program.or_else(on_path).unwrap_or("whisperq".into()),
        )
        .await
        .map_err(Error::unavailable)
    }
}

impl Transcriber {
    /// Loads the default models, or those that the `WHISPERQ_*` variables name.
    pub async fn load() -> Result<Self, Error> {
        Self::builder().load().await
    }

    /// For other models or settings.
    pub fn builder() -> TranscriberBuilder {
        TranscriberBuilder::default()
    }

    /// On a GPU, the start-up check runs `check_program`, a `whisperq` binary.
    #[doc(hidden)]
    pub async fn start(settings: Settings, loading: Loading, check_program: PathBuf) -> anyhow::Result<Self> {
        let pipeline =
            tokio::task::spawn_blocking(move || Pipeline::load(settings, loading, check_program)).await??;
        Ok(Self { pipeline: pipeline.into(), retry_for: None })
    }

    /// The worker calls the pipeline directly, because it admits a message before it parses it.
    #[doc(hidden)]
    pub fn pipeline(&self) -> &Arc<Pipeline> {
        &self.pipeline
    }

    /// How many files at once keep the engine full, while the next ones are decoded.
    pub fn files_at_once(&self) -> usize {
        let rows: usize = self.pipeline.runner.engines().iter().map(|info| info.rows).sum();
        (2 * rows).max(8).min(self.pipeline.settings.schedule.max_depth)
    }

    /// Sets for how long a call waits for room in the queue or among the streams, before it fails with `busy`. By
    /// default a file waits for ever, and a stream for ten minutes.
    #[must_use]
    pub fn retry_busy_for(self, max_wait: Duration) -> Self {
        Self { retry_for: Some(max_wait), ..self }
    }

    /// Transcribes a recording. Dropping the future cancels the work. The only deadline is `options.timeout_ms`, which
    /// counts from when the call has a place in the queue.
    pub async fn transcribe(&self, audio: impl Into<Audio>, options: &Options) -> Result<Reply, Error> {
        self.transcribe_with_progress(audio, options, drop).await
    }

    /// Like [`transcribe`](Self::transcribe), and passes on the chunks as they finish.
    pub async fn transcribe_with_progress(
        &self,
        audio: impl Into<Audio>,
        options: &Options,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Reply, Error> {
        let audio = audio.into().prepare().await?;
        let mut counted =
            Counted { pipeline: &self.pipeline, began: Instant::now(), outcome: Err(ErrorCode::Cancelled) };
        let outcome = self.answer(&audio, options, &mut on_progress).await;
        counted.outcome = match &outcome {
            Ok(answer) => Ok(answer.audio_seconds()),
            Err(Error::Refused(error)) => Err(error.code),
            Err(_) => Err(ErrorCode::Internal),
        };
        match outcome? {
            Answer::Reply(reply) => Ok(*reply),
            _ => Err(whisperq_protocol::Error::internal("there is no reply").into()),
        }
    }

    /// Opens a live stream, and gives a half that takes audio and one that gives events.
    ///
    /// ```no_run
    /// # use whisperq_api::{Error, LiveOptions};
    /// # use whisperq_protocol::LiveEventKind;
    /// # async fn example(transcriber: whisperq_runtime::Transcriber, samples: Vec<u8>) -> Result<(), Error> {
    /// let (mut audio, mut events) = transcriber.live(&LiveOptions::default()).await?;
    /// tokio::spawn(async move { audio.send(&samples).await });
    /// while let Some(event) = events.next().await {
    ///     if let LiveEventKind::Final(utterance) = event?.kind {
    ///         println!("{}", utterance.text);
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn live(&self, options: &LiveOptions) -> Result<(LiveAudio, LiveEvents), Error> {
        let retry_for = self.retry_for.unwrap_or(STREAM_WAIT);
        let (audio, events, task) = open_stream(InProcess(self.pipeline.clone()), options, retry_for).await?;
        tokio::spawn(task);
        Ok((audio, events))
    }

    /// Tries until there is room in the queue.
    async fn answer(
        &self,
        audio: &Audio,
        options: &Options,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<Answer, Error> {
        let (options, warnings) = options.checked(&self.pipeline.defaults(CLASS))?;
        let is_idle = || self.pipeline.runner.depth() + self.pipeline.open_streams() == 0;
        let began = Instant::now();
        loop {
            let was_idle = is_idle();
            let outcome = self.try_once(audio, options.clone(), warnings.clone(), on_progress).await;
            // With nothing else running, `busy` means that the temporary folder has no room, and waiting will not help.
            let error = outcome.as_ref().err().filter(|_| !(was_idle && is_idle()));
            match error.and_then(|error| error.busy_pause(began, self.retry_for.unwrap_or(Duration::MAX))) {
                Some(pause) => tokio::time::sleep(pause.min(MAX_PAUSE)).await,
                None => return outcome,
            }
        }
    }

    async fn try_once(
        &self,
        audio: &Audio,
        options: Options,
        warnings: Vec<String>,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<Answer, Error> {
        let pipeline = &self.pipeline;
        let priority = pipeline.priority(options.priority);
        let admission = pipeline.runner.admit(priority, CLASS, 0)?;
        let (progress, mut updates) = mpsc::unbounded_channel();
        let call = Call {
            id: options.id.clone().filter(|id| !id.is_empty()).unwrap_or_else(names::new_id),
            inputs: vec![Ok(Input::Sound(audio.open()?))],
            is_list: false,
            store: None,
            options,
            warnings,
            arrived: Instant::now(),
            class: CLASS,
            priority,
            keep_alive: false,
            progress: Some(progress),
        };
        let report = async {
            while let Some(update) = updates.recv().await {
                on_progress(update);
            }
        };
        tokio::select! {
            (answer, ()) = futures_util::future::join(pipeline.answer(admission, call), report) => Ok(answer?),
            fault = pipeline.runner.broken() => Err(Error::unavailable(fault)),
        }
    }
}

#[async_trait::async_trait]
impl Transcribe for Transcriber {
    fn retrying_busy_for(&self, max_wait: Duration) -> Box<dyn Transcribe> {
        Box::new(self.clone().retry_busy_for(max_wait))
    }

    async fn transcribe_file(
        &self,
        file: tokio::fs::File,
        options: &Options,
        on_progress: &mut (dyn FnMut(Progress) + Send),
    ) -> Result<Reply, Error> {
        self.transcribe_with_progress(file.into_std().await, options, on_progress).await
    }

    async fn open_stream(&self, options: &LiveOptions) -> Result<(LiveAudio, LiveEvents), Error> {
        self.live(options).await
    }

    async fn list_workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        Ok(vec![self.pipeline.status()])
    }

    async fn list_models(&self) -> Result<Vec<String>, Error> {
        Ok(self.pipeline.settings.models().into_iter().map(|model| model.name).collect())
    }

    fn check_ready(&self) -> Result<(), Error> {
        self.pipeline.runner.fault().map_or(Ok(()), |fault| Err(Error::unavailable(fault)))
    }
}

impl std::fmt::Debug for Transcriber {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Transcriber")
            .field("models", &self.pipeline.status().models)
            .finish_non_exhaustive()
    }
}
