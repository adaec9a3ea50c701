//! Takes uploads in, within the limits.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Failure, Gateway};

/// A refused caller may pause for this long in what it still sends.
const LINGER: Duration = Duration::from_secs(5);

/// A request's body. A caller that is still sending would see a broken connection instead of its refusal, so what
/// is left when this is dropped is read and thrown away.
struct Lingering {
    /// `None` once the body has ended.
    rest: Option<BodyDataStream>,
    /// False while the caller waits for `100 Continue`, which the first read sends.
    is_coming: bool,
    until: Instant,
}

impl Gateway {
    pub fn lingering(&self, request: Request) -> Request {
        if request.body().is_end_stream() {
            return request;
        }
        let is_coming = !request.headers().contains_key(header::EXPECT);
        let until = Instant::now() + self.settings.upload_timeout + LINGER;
        request.map(|body| {
            let mut body = Lingering { rest: Some(body.into_data_stream()), is_coming, until };
            Body::from_stream(stream::poll_fn(move |context| body.poll_next(context)))
        })
    }

    pub async fn in_time<T>(&self, upload: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let late = |_| {
            let limit = self.settings.upload_timeout.as_secs_f64();
            let message = format!("the upload has not ended and gateway.upload_timeout_s is {limit}");
            Failure::new(StatusCode::REQUEST_TIMEOUT, "upload_timeout", message)
        };
        timeout(self.settings.upload_timeout, upload).await.map_err(late)?
    }

    /// Writes an upload to a file that has no name, so that many large uploads take no memory.
    pub async fn spool(&self, content: impl Stream<Item = Result<Bytes, Failure>>) -> Result<File, Failure> {
        let mut file = File::from_std(tempfile::tempfile()?);
        let mut content = pin!(content);
        let mut size = 0;
        while let Some(bytes) = content.next().await.transpose()? {
            size += bytes.len();
            if size > self.settings.max_upload_bytes {
                return Err(Failure::too_large(None, self.settings.max_upload_bytes));
            }
            file.write_all(&bytes).await?;
        }
        file.flush().await?;
        file.rewind().await?;
        Ok(file)
    }
}

impl Lingering {
    fn poll_next(&mut self, context: &mut std::task::Context) -> Poll<Option<Result<Bytes, axum::Error>>> {
        self.is_coming = true;
        let next = self.rest.as_mut().map_or(Poll::Ready(None), |rest| rest.poll_next_unpin(context));
        if matches!(next, Poll::Ready(None | Some(Err(_)))) {
            self.rest = None;
        }
        next
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (Some(mut rest), true, Ok(runtime)) =
            (self.rest.take(), self.is_coming, tokio::runtime::Handle::try_current())
        {
            runtime.spawn(timeout_at(self.until, async move {
                while let Ok(Some(Ok(_))) = timeout(LINGER, rest.next()).await {}
            }));
        }
    }
}
