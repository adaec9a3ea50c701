//! Takes uploads in, within the limits.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};
use tokio::time::{Instant, timeout, timeout_at};
use whisperq_protocol::Error;

use super::Failure;
use crate::settings::Settings;

/// A refused caller may pause for this long in what it still sends.
const LINGER: Duration = Duration::from_secs(5);
/// What a form may have beside a large file. The known speakers are most of it.
const FIELDS_BYTES: usize = 32 << 20;
/// Each write to a file is a trip to another thread.
const WRITE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub struct UploadLimits {
    max_file_bytes: usize,
    /// The file may have `limits.max_object_bytes`, and only time without progress counts.
    is_large: bool,
    timeout: Duration,
}

#[derive(Clone)]
pub struct Upload {
    pub limits: UploadLimits,
    deadline: Arc<Mutex<Instant>>,
}

/// A request's body. A caller that is still sending would see a broken connection instead of its refusal, so what
/// is left when this is dropped is read and thrown away.
struct Lingering {
    /// `None` once the body has ended.
    rest: Option<BodyDataStream>,
    /// False while the caller waits for `100 Continue`, which the first read sends.
    is_coming: bool,
    upload: Upload,
}

impl UploadLimits {
    pub fn new(settings: &Settings, is_large: bool) -> Self {
        let max_file_bytes =
            if is_large { settings.pool.limits.max_object_bytes } else { settings.gateway.max_upload_bytes };
        Self { max_file_bytes, is_large, timeout: settings.gateway.upload_timeout }
    }

    pub fn max_body_bytes(self) -> usize {
        self.max_file_bytes.saturating_add(if self.is_large { FIELDS_BYTES } else { 0 })
    }

    pub fn check_file(self, size: u64) -> Result<(), Failure> {
        if size > self.max_file_bytes as u64 { Err(self.too_large(Some(size))) } else { Ok(()) }
    }

    /// `size` is `None` if the request did not say it.
    pub fn too_large(self, size: Option<u64>) -> Failure {
        let limit = self.max_file_bytes;
        let size = size.map_or(format!("over {limit}"), |size| size.to_string());
        let setting = if self.is_large { "limits.max_object_bytes" } else { "gateway.max_upload_bytes" };
        Error::too_large(format!("the request has {size} bytes and {setting} is {limit}")).into()
    }
}

impl Upload {
    /// The time begins now.
    pub fn begin(limits: UploadLimits, request: Request) -> (Self, Request) {
        let upload = Self { limits, deadline: Mutex::new(Instant::now() + limits.timeout).into() };
        if request.body().is_end_stream() {
            return (upload, request);
        }
        let is_coming = !request.headers().contains_key(header::EXPECT);
        let request = request.map(|body| {
            let mut body =
                Lingering { rest: Some(body.into_data_stream()), is_coming, upload: upload.clone() };
            Body::from_stream(stream::poll_fn(move |context| body.poll_next(context)))
        });
        (upload, request)
    }

    fn restart(&self) {
        *self.deadline.lock() = Instant::now() + self.limits.timeout;
    }

    fn note_progress(&self) {
        if self.limits.is_large {
            self.restart();
        }
    }

    pub async fn in_time<T>(&self, reading: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        // The wait for a place is not the caller's time.
        self.restart();
        let mut reading = pin!(reading);
        while let Some(deadline) =
            { Some(*self.deadline.lock()).filter(|deadline| *deadline > Instant::now()) }
        {
            if let Ok(outcome) = timeout_at(deadline, &mut reading).await {
                return outcome;
            }
        }
        let limit = self.limits.timeout.as_secs_f64();
        let what = if self.limits.is_large { "has stalled" } else { "has not ended" };
        let message = format!("the upload {what} and gateway.upload_timeout_s is {limit}");
        Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "upload_timeout", message))
    }

    /// Writes an upload to a file that has no name, so that many large uploads take no memory.
    pub async fn spool(&self, content: impl Stream<Item = Result<Bytes, Failure>>) -> Result<File, Failure> {
        let mut file = BufWriter::with_capacity(WRITE_BYTES, File::from_std(tempfile::tempfile()?));
        let mut content = pin!(content);
        let mut size = 0;
        while let Some(bytes) = content.next().await.transpose()? {
            size += bytes.len();
            if size > self.limits.max_file_bytes {
                return Err(self.limits.too_large(None));
            }
            file.write_all(&bytes).await?;
            self.note_progress();
        }
        file.flush().await?;
        let mut file = file.into_inner();
        file.rewind().await?;
        Ok(file)
    }
}

impl Lingering {
    fn poll_next(&mut self, context: &mut std::task::Context) -> Poll<Option<Result<Bytes, axum::Error>>> {
        self.is_coming = true;
        let next = self.rest.as_mut().map_or(Poll::Ready(None), |rest| rest.poll_next_unpin(context));
        match next {
            Poll::Ready(None | Some(Err(_))) => self.rest = None,
            Poll::Ready(Some(Ok(_))) => self.upload.note_progress(),
            Poll::Pending => {}
        }
        next
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (Some(mut rest), true, Ok(runtime)) =
            (self.rest.take(), self.is_coming, tokio::runtime::Handle::try_current())
        {
            runtime.spawn(timeout_at(*self.upload.deadline.lock() + LINGER, async move {
                while let Ok(Some(Ok(_))) = timeout(LINGER, rest.next()).await {}
            }));
        }
    }
}
