//! Takes uploads in, within the limits.

use std::pin::pin;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use super::{Failure, Gateway};

/// A caller that is still sending sees a broken connection instead of its refusal, so what it
/// sends is read and dropped for this long.
const LINGER: Duration = Duration::from_secs(5);

impl Gateway {
    pub(super) async fn in_time<T>(
        &self,
        upload: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let late = |_| {
            Failure::new(StatusCode::REQUEST_TIMEOUT, "upload_timeout", "gateway.upload_timeout_s has passed")
        };
        tokio::time::timeout(self.settings.upload_timeout, upload).await.map_err(late)?
    }

    /// Into a file that has no name, so that many large uploads take no memory.
    pub(super) async fn spool(
        &self,
        content: impl Stream<Item = Result<Bytes, Failure>>,
    ) -> Result<File, Failure> {
        let (mut file, mut content, mut size) = (File::from_std(tempfile::tempfile()?), pin!(content), 0);
        while let Some(bytes) = content.next().await.transpose()? {
            size += bytes.len();
            if size > self.settings.max_upload_bytes {
                return Err(Failure::too_large());
            }
            file.write_all(&bytes).await?;
        }
        file.flush().await?;
        file.rewind().await?;
        Ok(file)
    }
}

pub fn refuse(request: Request, failure: Failure) -> Response {
    // One that waits for leave to send has sent nothing.
    if !request.headers().contains_key(header::EXPECT) {
        let rest =
            request.into_body().into_data_stream().take_while(|bytes| std::future::ready(bytes.is_ok()));
        tokio::spawn(tokio::time::timeout(LINGER, rest.count()));
    }
    failure.into_response()
}
