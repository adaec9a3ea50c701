//! A session's WebSocket. It is read while the session waits for the pool too, so that pings are answered.

use std::collections::VecDeque;
use std::error::Error as _;
use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket};
use bytes::Bytes;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until, timeout};
use whisperq_protocol::Error;

use super::wire::{Fault, new_id};

/// A larger event cannot be passed over without holding it, and ends the session.
pub const MAX_EVENT_BYTES: usize = 32 << 20;
/// The limit for events that wait for the session. That is two minutes of audio, and a stream waits one minute for a worker.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
/// An event counts for this much at least.
const MIN_EVENT_BYTES: usize = 256;
/// A caller is pinged after this long without a message, and one that then stays silent for as long is gone.
const QUIET: Duration = Duration::from_secs(60);
const CLOSING: Duration = Duration::from_secs(2);
/// The limit for all sessions' read buffers together, counted in whole MiB each.
const MAX_BUFFERS_MIB: usize = 1024;

static BUFFERS: Semaphore = Semaphore::const_new(MAX_BUFFERS_MIB);

pub struct Caller {
    socket: WebSocket,
    backlog: VecDeque<Bytes>,
    backlog_bytes: usize,
    /// When the caller was last heard or pinged.
    since: Instant,
    is_pinged: bool,
    closed: Option<Instant>,
    buffer: Option<SemaphorePermit<'static>>,
}

impl Caller {
    pub fn new(socket: WebSocket) -> Self {
        Self {
            socket,
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            since: Instant::now(),
            is_pinged: false,
            closed: None,
            buffer: None,
        }
    }

    /// No event is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Bytes, Fault> {
        loop {
            if let Some(event) = self.backlog.pop_front() {
                self.backlog_bytes -= event.len().max(MIN_EVENT_BYTES);
                return Ok(event);
            }
            self.read().await?;
        }
    }

    /// Keeps events for `next`, and returns only when the caller has gone. After a close in good order, what the
    /// session is doing has a moment to finish.
    pub async fn listen(&mut self) -> Fault {
        while self.backlog_bytes < MAX_BACKLOG_BYTES {
            match (self.read().await, self.closed) {
                (Ok(()), _) => {}
                (Err(fault), None) => return fault,
                (Err(fault), Some(closed)) => {
                    sleep_until(closed + CLOSING).await;
                    return fault;
                }
            }
        }
        std::future::pending().await
    }

    pub async fn listen_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Fault> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            fault = self.listen() => Err(fault),
        }
    }

    async fn read(&mut self) -> Result<(), Fault> {
        if self.closed.is_some() {
            return Err(Fault::CallerClosed);
        }
        let message = tokio::select! {
            biased;
            message = self.socket.recv() => message,
            () = sleep_until(self.since + QUIET) => return self.ping().await,
        };
        self.since = Instant::now();
        self.is_pinged = false;
        match message.ok_or(Fault::CallerLeft)?.map_err(fault)? {
            Message::Ping(_) | Message::Pong(_) => {}
            Message::Close(_) => {
                self.closed = Some(self.since);
                self.backlog = VecDeque::new();
                self.backlog_bytes = 0;
            }
            message => {
                let event = message.into_data();
                self.hold(event.len())?;
                self.backlog_bytes += event.len().max(MIN_EVENT_BYTES);
                self.backlog.push_back(event);
            }
        }
        Ok(())
    }

    /// The socket's buffer grows to its largest event and does not shrink.
    fn hold(&mut self, bytes: usize) -> Result<(), Fault> {
        let held = self.buffer.as_ref().map_or(0, SemaphorePermit::num_permits);
        let more @ 1.. = (bytes >> 20).saturating_sub(held) else { return Ok(()) };
        let permit = BUFFERS.try_acquire_many(more as u32).map_err(|_| {
            let message = format!("the sessions' largest events would take over {MAX_BUFFERS_MIB} MiB together; send less in each");
            Fault::Fatal(Error::busy(message, Duration::from_secs(1)).into())
        })?;
        match &mut self.buffer {
            Some(buffer) => buffer.merge(permit),
            none => *none = Some(permit),
        }
        Ok(())
    }

    async fn ping(&mut self) -> Result<(), Fault> {
        if self.is_pinged {
            return Err(Fault::CallerLeft);
        }
        self.since = Instant::now();
        self.is_pinged = true;
        self.write(Message::Ping("".into())).await
    }

    pub async fn send(&mut self, events: impl IntoIterator<Item = Value>) -> Result<(), Fault> {
        for mut event in events {
            event["event_id"] = new_id("event").into();
            self.write(Message::Text(event.to_string().into())).await?;
        }
        Ok(())
    }

    async fn write(&mut self, message: Message) -> Result<(), Fault> {
        if self.closed.is_some() {
            return Ok(());
        }
        matches!(timeout(QUIET, self.socket.send(message)).await, Ok(Ok(())))
            .then_some(())
            .ok_or(Fault::CallerLeft)
    }

    /// Closing with unread messages would reset the connection, and the caller might lose the last events.
    pub async fn close(mut self, code: u16, reason: &'static str) {
        let close = async {
            let _ = self.socket.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await;
            while let Some(Ok(_)) = self.socket.recv().await {}
        };
        let _ = timeout(CLOSING, close).await;
    }
}

fn fault(error: axum::Error) -> Fault {
    use tungstenite::error::{CapacityError::MessageTooLong, Error::Capacity};
    match error.source().and_then(|cause| cause.downcast_ref()) {
        Some(Capacity(MessageTooLong { size, .. })) => Fault::Fatal(
            Error::too_large(format!("the event has {size} bytes and the limit is {MAX_EVENT_BYTES}")).into(),
        ),
        _ => Fault::CallerLeft,
    }
}
