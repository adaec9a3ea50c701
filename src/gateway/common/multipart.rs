//! A multipart form that is read in bounded memory. The parser keeps all that comes while it looks for a boundary or for
//! the end of a part's headers, so a body that has brought no part or content for long is refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, ready};

use axum::body::Body;
use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::{Failure, UploadLimits};

/// Far more than a preamble or a part's headers have.
const MAX_UNPARSED_BYTES: usize = 64 << 10;

pub struct Parts {
    form: Multipart,
    progress: Progress,
}

pub struct Part<'a> {
    field: Field<'a>,
    progress: &'a Progress,
}

struct Progress {
    /// The bytes that the parser has taken since it last gave anything.
    unparsed: Arc<AtomicUsize>,
    limits: UploadLimits,
}

impl Parts {
    pub async fn new(request: Request, limits: UploadLimits, file_field: &str) -> Result<Self, Failure> {
        let progress = Progress { unparsed: Arc::default(), limits };
        let request = request.map(|body| metered(body, progress.unparsed.clone()));
        let form = Multipart::from_request(request, &()).await;
        let form = form.map_err(|_| {
            Failure::bad_request(None, format!("send multipart/form-data with the audio as `{file_field}`"))
        })?;
        Ok(Self { form, progress })
    }

    /// The part before must have been read to its end.
    pub async fn next(&mut self) -> Result<Option<Part<'_>>, Failure> {
        let field = self.progress.note(self.form.next_field().await)?;
        Ok(field.map(|field| Part { field, progress: &self.progress }))
    }
}

impl Part<'_> {
    pub fn name(&self) -> &str {
        self.field.name().unwrap_or_default()
    }

    pub fn content(&mut self) -> impl Stream<Item = Result<Bytes, Failure>> + Unpin {
        let progress = self.progress;
        (&mut self.field).map(move |chunk| progress.note(chunk))
    }

    pub async fn skip(&mut self) -> Result<(), Failure> {
        self.content().try_for_each(async |_| Ok(())).await
    }
}

impl Progress {
    fn note<T>(&self, outcome: Result<T, MultipartError>) -> Result<T, Failure> {
        self.unparsed.store(0, Ordering::Relaxed);
        outcome.map_err(|error| match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => self.limits.too_large(None),
            _ => Failure::bad_request(
                None,
                "the form is cut off or is not valid multipart/form-data with the boundary that Content-Type names",
            ),
        })
    }
}

fn metered(body: Body, unparsed: Arc<AtomicUsize>) -> Body {
    let mut chunks = body.into_data_stream();
    let mut has_paused = false;
    Body::from_stream(stream::poll_fn(move |context| {
        let is_behind = unparsed.load(Ordering::Relaxed) > MAX_UNPARSED_BYTES;
        // The parser takes all that is ready before it looks at any of it, so it gets one turn to do that.
        if std::mem::replace(&mut has_paused, is_behind) && is_behind {
            return Poll::Ready(Some(Err(axum::Error::new("the form does not go on"))));
        }
        if is_behind {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let chunk = ready!(chunks.poll_next_unpin(context));
        unparsed.fetch_add(chunk.iter().flatten().map(Bytes::len).sum(), Ordering::Relaxed);
        Poll::Ready(chunk)
    }))
}
