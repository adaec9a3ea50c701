//! The models in this process, or a pool. Each method starts a task.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use whisperq::client::{Client, Job};
use whisperq::embedding::{Admin, Settings};
use whisperq::protocol::{Progress, SampleEncoding};
use whisperq::{Error, LiveOptions, Transcriber};
use whisperq_protocol::field::Field;
use whisperq_protocol::value::Value;
use whisperq_settings::{Layers, environment};

use crate::events::{Payload, Task, block_on, is_forked, post, spawn};
use crate::inputs::{Fields, HeldFile, Input};
use crate::stream::Stream;

/// Enough files at once to keep a few workers full.
const POOL_CONCURRENCY: usize = 64;
/// A stream waits this long for a worker, as a job's caller does for the server.
const STREAM_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
enum Kind {
    Local(Transcriber),
    Pool(Arc<Client>, Arc<Settings>),
}

#[pyclass(frozen, module = "whisperq._native")]
pub struct Backend {
    /// `None` once it is closed.
    kind: Mutex<Option<Kind>>,
    /// How many files keep it busy.
    #[pyo3(get)]
    concurrency: usize,
}

/// `program` is the `whisperq` command, for the start-up check on a GPU.
#[pyfunction]
pub fn load(
    task: u64,
    file: Option<PathBuf>,
    values: Vec<(String, String)>,
    program: PathBuf,
) -> PyResult<Task> {
    let builder = Transcriber::builder().check_program(program);
    let builder = file.into_iter().fold(builder, |builder, file| builder.file(file));
    let builder = values.into_iter().fold(builder, |builder, (key, value)| builder.set(&key, value));
    spawn(task, async move {
        let transcriber = builder.load().await?;
        let concurrency = transcriber.files_at_once();
        Ok(Payload::Backend(Backend { kind: Some(Kind::Local(transcriber)).into(), concurrency }))
    })
}

#[pyfunction]
pub fn connect(task: u64, file: Option<PathBuf>, values: Vec<(String, String)>) -> PyResult<Task> {
    let settings =
        Layers::new(file.as_deref(), environment(), &values).and_then(|layers| Settings::read(&layers));
    spawn(task, async move {
        let settings = settings.map_err(Error::invalid)?;
        // The Rust client calls unreadable credentials `unavailable`, which would invite a retry.
        whisperq_client::nats::connect_options(&settings.pool.nats).map_err(Error::invalid)?;
        let client = Client::with_settings(&settings.pool, false).await?.keep_alive();
        Ok(Payload::Backend(Backend {
            kind: Some(Kind::Pool(client.into(), settings.into())).into(),
            concurrency: POOL_CONCURRENCY,
        }))
    })
}

fn refusal_or_outage(error: anyhow::Error) -> Error {
    error.downcast().unwrap_or_else(Error::unavailable)
}

impl Backend {
    fn start<F>(&self, task: u64, work: impl FnOnce(Kind) -> F + Send + 'static) -> PyResult<Task>
    where
        F: Future<Output = Result<Payload, Error>> + Send + 'static,
    {
        let kind = self.kind.lock().clone();
        spawn(task, async move {
            work(kind.ok_or_else(|| Error::invalid("this Transcriber or Pool has been closed"))?).await
        })
    }
}

impl Kind {
    fn pool(self) -> Result<(Arc<Client>, Arc<Settings>), Error> {
        let Self::Pool(client, settings) = self else { return Err(Error::invalid("jobs need a pool")) };
        Ok((client, settings))
    }

    fn admin(self) -> Result<Admin, Error> {
        let (client, settings) = self.pool()?;
        client.check_connection().map(|()| Admin::new(&client, &settings))
    }
}

fn job(id: String, seq: u64) -> Job {
    let mut job = Job::named(id);
    job.seq = seq;
    job
}

#[pymethods]
impl Backend {
    /// Each update is the seconds that are done, and all of them. With `holds`, a path is opened before this returns.
    fn transcribe(&self, task: u64, audio: Input, fields: Fields, holds: bool) -> PyResult<Task> {
        let held = match &audio {
            Input::Path(path) if holds => Some(HeldFile::open(path)),
            _ => None,
        };
        let report = move |progress: Progress| {
            post(task, "update", Payload::json(&(progress.done_s, progress.duration)))
        };
        self.start(task, async move |kind| {
            let held = held.transpose()?;
            let file = held.as_ref().map(HeldFile::file).transpose()?;
            let options = fields.into_options().await?;
            let reply = match (kind, file) {
                (Kind::Local(own), file) => {
                    let audio = file.map_or_else(|| audio.into_audio(), Into::into);
                    own.transcribe_with_progress(audio, &options, report).await
                }
                (Kind::Pool(client, _), Some(file)) => {
                    client.transcribe_with_progress(tokio::fs::File::from_std(file), &options, report).await
                }
                (Kind::Pool(client, _), None) => {
                    client.transcribe_with_progress(audio.into_reader().await?, &options, report).await
                }
            };
            held.as_ref().map(HeldFile::check).transpose()?;
            Ok(Payload::json(&reply?))
        })
    }

    /// `format` is the samples' encoding, rate and channels.
    fn live(
        &self,
        task: u64,
        format: (String, u32, u16),
        partials: bool,
        silence_ms: u64,
        fields: Fields,
    ) -> PyResult<Task> {
        self.start(task, async move |kind| {
            let mut live = LiveOptions::default();
            live.encoding =
                Field { name: "encoding", value: &Value::Text(format.0) }.choice(&SampleEncoding::NAMES)?;
            live.sampling_rate = format.1;
            live.channels = format.2;
            live.partials = partials;
            live.silence_ms = silence_ms;
            live.options = fields.into_options().await?;
            let halves = match kind {
                Kind::Local(own) => own.live(&live).await,
                Kind::Pool(client, _) => Client::clone(&client).retry_busy_for(STREAM_WAIT).live(&live).await,
            };
            Ok(Payload::Stream(Stream::new(halves?)))
        })
    }

    fn submit(&self, task: u64, audio: Input, fields: Fields) -> PyResult<Task> {
        self.start(task, async move |kind| {
            let job =
                kind.pool()?.0.submit(audio.into_reader().await?, &fields.into_options().await?).await?;
            Ok(Payload::json(&(job.id, job.seq)))
        })
    }

    fn result(&self, task: u64, id: String, seq: u64) -> PyResult<Task> {
        self.start(task, async move |kind| Ok(Payload::json(&kind.pool()?.0.result(&job(id, seq)).await?)))
    }

    fn wait(&self, task: u64, id: String, seq: u64) -> PyResult<Task> {
        self.start(task, async move |kind| Ok(Payload::json(&kind.pool()?.0.wait(&job(id, seq)).await?)))
    }

    fn jobs(&self, task: u64) -> PyResult<Task> {
        self.start(task, async move |kind| {
            Ok(Payload::json(&kind.admin()?.list().await.map_err(Error::unavailable)?))
        })
    }

    fn cancel(&self, task: u64, id: String) -> PyResult<Task> {
        self.start(task, async move |kind| {
            Ok(Payload::json(&kind.admin()?.cancel(&id).await.map_err(refusal_or_outage)?))
        })
    }

    fn delete(&self, task: u64, id: String) -> PyResult<Task> {
        self.start(task, async move |kind| {
            Ok(Payload::json(&kind.admin()?.delete(&id).await.map_err(refusal_or_outage)?))
        })
    }

    /// Work that has begun goes on. For a pool, this lets cancelled calls tell their workers.
    fn close(&self, py: Python) {
        let kind = self.kind.lock().take();
        if is_forked() {
            return std::mem::forget(kind);
        }
        py.detach(|| match kind {
            Some(Kind::Pool(client, _)) => block_on(async move { client.finish().await }),
            local => drop(local),
        });
    }
}
