//! OpenAI's Realtime protocol, for transcription. `caller` is a connection's socket, `session` has its settings, and
//! `items` makes its events of a live stream's.

mod caller;
mod items;
mod session;
mod wire;

use std::time::Duration;

use axum::extract::Extension;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{WebSocketUpgrade, close_code};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::Response;
use base64::prelude::*;
use bytes::Bytes;
use serde_json::{Value, json};
use whisperq_api::{LiveAudio, LiveEvents};
use whisperq_protocol::{Error, LiveEvent, LiveEventKind, quoted};

use crate::gateway::common::{Call, Failure, json_limit, parameter};
use crate::gateway::openai;
use caller::{Caller, MAX_EVENT_BYTES};
use items::Items;
use session::Session;
use wire::{Fault, check_size};

/// As much as OpenAI takes in one event.
const MAX_AUDIO_BYTES: usize = 15 << 20;
/// The limit for an event that is not audio. Its fields are copied several times.
const MAX_UPDATE_BYTES: usize = 1 << 20;
const MAX_EVENT_ID_BYTES: usize = 512;
/// The library's own size would be most of an idle session's memory.
const READ_BUFFER_BYTES: usize = 16 << 10;
/// After the caller has closed in good order, its stream has this long to end so too.
const LAST_EVENTS: Duration = Duration::from_secs(2);

/// A browser cannot set headers, and gives the key as a subprotocol.
pub fn key(headers: &HeaderMap) -> Option<&str> {
    subprotocols(headers).find_map(|name| name.strip_prefix("openai-insecure-api-key."))
}

fn subprotocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

pub async fn connect(
    Extension(call): Extension<Call>,
    headers: HeaderMap,
    uri: Uri,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Failure> {
    let upgrade = upgrade.map_err(|_| {
        Failure::new(StatusCode::UPGRADE_REQUIRED, "bad_request", "this route is a WebSocket")
    })?;
    let is_beta = headers.get("openai-beta").is_some_and(|value| value.as_bytes().starts_with(b"realtime"))
        || subprotocols(&headers).any(|name| name.starts_with("openai-beta.realtime"));
    let session = Session::new(is_beta, parameter(&uri, "model"));
    let upgrade = upgrade
        .protocols(["realtime"])
        .max_message_size(MAX_EVENT_BYTES)
        .max_frame_size(MAX_EVENT_BYTES)
        .read_buffer_size(READ_BUFFER_BYTES);
    let tasks = call.gateway.tasks.clone();
    Ok(upgrade.on_upgrade(move |socket| {
        let connection = Connection {
            call,
            caller: Caller::new(socket),
            session,
            items: Items::default(),
            stream: None,
            is_counted: false,
        };
        tasks.track_future(connection.run())
    }))
}

struct Connection {
    call: Call,
    caller: Caller,
    session: Session,
    items: Items,
    /// The stream is opened when it is needed, and anew when the settings change.
    stream: Option<(LiveAudio, LiveEvents)>,
    /// A session counts as one request, from its first audio.
    is_counted: bool,
}

impl Connection {
    async fn run(mut self) {
        let outcome = self.converse().await;
        let stream = self.stream.take().filter(|_| matches!(outcome, Err(Fault::CallerClosed)));
        let (code, reason) = match outcome {
            Ok(()) => (close_code::AWAY, "the gateway is stopping"),
            Err(Fault::CallerClosed | Fault::CallerLeft) => (close_code::NORMAL, ""),
            Err(Fault::Refused(failure) | Fault::Fatal(failure)) => {
                let failed = self.items.fail(&openai::error(&failure)["error"]);
                let _ = self.caller.send(failed.into_iter().chain([error(&failure, &Value::Null)])).await;
                let code = match failure.status {
                    StatusCode::TOO_MANY_REQUESTS => close_code::AGAIN,
                    StatusCode::PAYLOAD_TOO_LARGE => close_code::SIZE,
                    StatusCode::UNAUTHORIZED => close_code::POLICY,
                    _ => close_code::ERROR,
                };
                self.call.line.facts.lock().code = Some(failure.code);
                (code, failure.code)
            }
        };
        // Dropping the events would cancel the stream.
        let end_stream = async {
            let Some((audio, mut events)) = stream else { return };
            drop(audio);
            while events.next().await.is_some() {}
        };
        let _ = tokio::join!(
            tokio::time::timeout(LAST_EVENTS, end_stream),
            self.caller.close(code, reason),
            self.call.store_usage()
        );
    }

    /// Runs until the gateway stops.
    async fn converse(&mut self) -> Result<(), Fault> {
        self.caller.send([self.session.event("created")]).await?;
        loop {
            tokio::select! {
                biased;
                () = self.call.gateway.stop.cancelled() => return self.finish_stream().await,
                event = next_event(&mut self.stream) => self.pass_on(event).await?,
                message = self.caller.next() => self.answer(message?).await?,
            }
        }
    }

    async fn answer(&mut self, message: Bytes) -> Result<(), Fault> {
        if let Err(failure) = json_limit::check(&message) {
            return self.caller.send([error(&failure, &Value::Null)]).await;
        }
        let event: Value = serde_json::from_slice(&message).unwrap_or_default();
        let size = message.len();
        drop(message);
        match self.apply(&event, size).await {
            Err(Fault::Refused(failure)) => self.caller.send([error(&failure, &event["event_id"])]).await,
            outcome => outcome,
        }
    }

    async fn apply(&mut self, event: &Value, size: usize) -> Result<(), Fault> {
        match event["type"].as_str() {
            Some(kind @ ("session.update" | "transcription_session.update")) => {
                check_size("the event", size, MAX_UPDATE_BYTES)?;
                self.update(self.session.updated(kind, &event["session"])?).await?;
                self.caller.send([self.session.event("updated")]).await
            }
            Some("input_audio_buffer.append") => {
                let samples = event["audio"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
                let samples = samples.ok_or_else(|| {
                    Failure::bad_request(Some("audio"), "`audio` must be samples in base64")
                })?;
                check_size("the event's audio", samples.len(), MAX_AUDIO_BYTES)?;
                if let Err(failure) = self.caller.listen_during(self.call.check_allowance()).await? {
                    self.finish_stream().await?;
                    return Err(Fault::Fatal(failure));
                }
                if self.stream.is_none() {
                    self.stream = Some(self.open(self.session.clone()).await?.map_err(opening_fault)?);
                    self.items.begin(&self.session);
                }
                self.items.append(samples.len());
                let is_first = !std::mem::replace(&mut self.is_counted, true);
                self.call.count(is_first.into(), self.session.format.seconds(samples.len() as u64));
                self.send_audio(&samples).await
            }
            Some(kind @ ("input_audio_buffer.commit" | "input_audio_buffer.clear")) => {
                let events =
                    if kind.ends_with("clear") { self.items.clear() } else { self.items.commit()? };
                if let Some((audio, _)) = &mut self.stream {
                    let _ = self.caller.listen_during(audio.commit()).await?;
                }
                self.caller.send(events).await
            }
            Some(other) => {
                let message = format!("a transcription session has no event {}", quoted(other));
                Err(Failure::bad_request(Some("type"), message).into())
            }
            None => Err(Failure::bad_request(Some("type"), "an event is a JSON object with a `type`").into()),
        }
    }

    /// Events go on while the audio waits for room. If the stream is over, they say why.
    async fn send_audio(&mut self, samples: &[u8]) -> Result<(), Fault> {
        let Some((mut audio, mut events)) = self.stream.take() else { return Ok(()) };
        {
            let mut sending = std::pin::pin!(audio.send(samples));
            loop {
                tokio::select! {
                    biased;
                    Some(event) = events.next() => self.pass_on(event).await?,
                    _ = &mut sending => break,
                    fault = self.caller.listen() => return Err(fault),
                }
            }
        }
        self.stream = Some((audio, events));
        Ok(())
    }

    /// A worker judges the settings, so they hold only once a stream has opened with them.
    async fn update(&mut self, session: Session) -> Result<(), Fault> {
        if self.stream.is_none() || !session.has_same_stream(&self.session) {
            let opened = match self.open(session.clone()).await?.map_err(opening_fault) {
                Err(fault @ Fault::Refused(_)) => return Err(fault),
                Err(fault) if self.stream.is_none() => return Err(fault),
                opened => opened,
            };
            self.finish_stream().await?;
            // If the pool was full, the old stream's place is free by now.
            self.stream = Some(match opened {
                Ok(stream) => stream,
                Err(_) => self.open(session.clone()).await?.map_err(Fault::Fatal)?,
            });
            self.items.begin(&session);
        }
        self.session = session;
        Ok(())
    }

    /// The inner error is the pool's.
    async fn open(&mut self, session: Session) -> Result<Result<(LiveAudio, LiveEvents), Failure>, Fault> {
        let mut live = session.live_options();
        live.options.id = Some(self.call.line.facts.lock().id.clone());
        let opened = self.caller.listen_during(self.call.gateway.backend.open_stream(&live)).await?;
        Ok(opened.map_err(Failure::from))
    }

    /// The audio so far is committed and transcribed.
    async fn finish_stream(&mut self) -> Result<(), Fault> {
        let Some((audio, mut events)) = self.stream.take() else { return Ok(()) };
        drop(audio);
        while let Some(event) = self.caller.listen_during(events.next()).await? {
            self.pass_on(event).await?;
        }
        Ok(())
    }

    async fn pass_on(&mut self, event: Result<LiveEvent, whisperq_api::Error>) -> Result<(), Fault> {
        let event = event.map_err(|error| Fault::Fatal(error.into()))?;
        if matches!(event.kind, LiveEventKind::Final(_)) {
            self.call.store_usage().await;
        }
        let events = self.items.follow(event);
        self.caller.send(events).await
    }
}

/// Settings that the worker refuses leave the session as it was.
fn opening_fault(failure: Failure) -> Fault {
    match failure.status {
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => Fault::Refused(failure),
        _ => Fault::Fatal(failure),
    }
}

/// Without a stream this never returns.
async fn next_event(stream: &mut Option<(LiveAudio, LiveEvents)>) -> Result<LiveEvent, whisperq_api::Error> {
    match stream {
        Some((_, events)) => {
            events.next().await.unwrap_or_else(|| Err(Error::internal("the stream has ended").into()))
        }
        None => std::future::pending().await,
    }
}

fn error(failure: &Failure, event_id: &Value) -> Value {
    let mut event = openai::error(failure);
    event["type"] = "error".into();
    event["error"]["event_id"] = json!(event_id.as_str().filter(|id| id.len() <= MAX_EVENT_ID_BYTES));
    event
}
