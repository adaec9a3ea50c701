//! The thread that runs the tasks, and the queue that takes their news to Python.

use std::sync::{LazyLock, OnceLock, mpsc};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use serde::Serialize;
use serde_json::json;
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;
use whisperq::Error;

use crate::backend::Backend;
use crate::stream::Stream;

pub enum Payload {
    Json(String),
    Backend(Backend),
    Stream(Stream),
}

/// A task's number, the kind of news, and the news. `None` stops the reader.
type Event = Option<(u64, &'static str, Payload)>;

static QUEUE: LazyLock<(mpsc::Sender<Event>, Mutex<mpsc::Receiver<Event>>)> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::channel();
    (sender, receiver.into())
});
/// With the process that started it.
static RUNTIME: OnceLock<(Handle, u32)> = OnceLock::new();

#[pyclass(frozen, module = "whisperq._native")]
pub struct Task(AbortHandle);

#[pymethods]
impl Task {
    fn cancel(&self) {
        self.0.abort();
    }
}

impl Payload {
    pub fn json(value: &impl Serialize) -> Self {
        Self::Json(serde_json::to_string(value).unwrap_or_default())
    }
}

pub fn post(task: u64, kind: &'static str, payload: Payload) {
    let _ = QUEUE.0.send(Some((task, kind, payload)));
}

/// A child of `fork` has none of the threads, and their locks may be held for ever.
pub fn is_forked() -> bool {
    RUNTIME.get().is_some_and(|(_, process)| *process != std::process::id())
}

fn runtime() -> PyResult<&'static Handle> {
    if let Some((handle, _)) = RUNTIME.get() {
        return Ok(handle);
    }
    crate::logging::start();
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("whisperq".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(&RUNTIME.get_or_init(|| (handle, std::process::id())).0)
}

/// Posts `done` or `failed` for the task, unless it is cancelled first.
pub fn spawn(
    task: u64,
    work: impl Future<Output = Result<Payload, Error>> + Send + 'static,
) -> PyResult<Task> {
    let running = runtime()?.spawn(work);
    let handle = running.abort_handle();
    runtime()?.spawn(async move {
        match running.await {
            Ok(Ok(payload)) => post(task, "done", payload),
            Ok(Err(error)) => post(task, "failed", describe(error)),
            Err(fault) if fault.is_panic() => {
                post(task, "failed", describe(whisperq_protocol::Error::internal(fault.to_string()).into()))
            }
            Err(_) => {}
        }
    });
    Ok(Task(handle))
}

/// For a thread of Python's that has let go of the GIL. The work begins after the tasks that were cancelled have ended.
pub fn block_on(work: impl Future<Output = ()> + Send + 'static) {
    if let Some((runtime, _)) = RUNTIME.get() {
        let _ = runtime.block_on(runtime.spawn(work));
    }
}

fn describe(error: Error) -> Payload {
    Payload::json(&match error {
        Error::Refused(error) => {
            json!({"code": error.code, "message": error.message, "retryable": error.retryable})
        }
        Error::Unavailable(message) => json!({"code": "unavailable", "message": message, "retryable": true}),
        other => json!({"code": "bad_request", "message": other.to_string(), "retryable": false}),
    })
}

#[pyfunction]
pub fn next_event(py: Python) -> PyResult<Option<(u64, &'static str, Py<PyAny>)>> {
    let Some((task, kind, payload)) = py.detach(|| QUEUE.1.lock().recv().ok().flatten()) else {
        return Ok(None);
    };
    let payload = match payload {
        Payload::Json(text) => text.into_py_any(py),
        Payload::Backend(backend) => backend.into_py_any(py),
        Payload::Stream(stream) => stream.into_py_any(py),
    };
    Ok(Some((task, kind, payload?)))
}

#[pyfunction]
pub fn stop_events() {
    let _ = QUEUE.0.send(None);
}
