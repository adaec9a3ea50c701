//! OpenAI's Realtime protocol, for transcription. `session` has a connection's settings, and `items` makes its
//! events of a live stream's.

mod items;
mod session;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::extract::{Extension, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::Response;
use base64::prelude::*;
use serde_json::{Value, json};
use whisperq_client::{LiveAudio, LiveEvents};
use whisperq_protocol::{LiveEvent, names, quoted};

use super::{Failure, Gateway, Permit, openai};
use items::Items;
use session::Session;

/// OpenAI takes 15 MiB of audio in one event, and this is that in base64.
const MAX_EVENT_BYTES: usize = 21 << 20;
/// A caller is pinged after this long without a message, and one that then stays silent for as long is gone.
const QUIET: Duration = Duration::from_secs(60);

/// A browser cannot set headers, and gives the key as a subprotocol.
pub fn key(headers: &HeaderMap) -> Option<&str> {
    subprotocols(headers).find_map(|name| name.strip_prefix("openai-insecure-api-key."))
}

fn subprotocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

pub async fn connect(
    State(gateway): State<Arc<Gateway>>,
    Extension(permit): Extension<Permit>,
    headers: HeaderMap,
    uri: Uri,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Failure> {
    let upgrade = upgrade.map_err(|_| {
        Failure::new(StatusCode::UPGRADE_REQUIRED, "bad_request", "this route is a WebSocket")
    })?;
    let is_beta = headers.get("openai-beta").is_some_and(|value| value.as_bytes().starts_with(b"realtime"))
        || subprotocols(&headers).any(|name| name.starts_with("openai-beta.realtime"));
    let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let session =
        Session::new(is_beta, query.find(|(name, _)| name == "model").map(|(_, model)| model.into_owned()));
    let upgrade =
        upgrade.protocols(["realtime"]).max_message_size(MAX_EVENT_BYTES).max_frame_size(MAX_EVENT_BYTES);
    let sockets = gateway.sockets.clone();
    Ok(upgrade.on_upgrade(move |socket| {
        let connection =
            Connection { gateway, socket, session, items: Items::default(), stream: None, _permit: permit };
        sockets.track_future(connection.run())
    }))
}

struct Connection {
    gateway: Arc<Gateway>,
    socket: WebSocket,
    session: Session,
    items: Items,
    /// It is opened when it is needed, and anew when the settings change.
    stream: Option<(LiveAudio, LiveEvents)>,
    _permit: Permit,
}

enum Fault {
    /// The event is refused, and the connection goes on.
    Refused(Failure),
    /// The pool cannot go on.
    Fatal(Failure),
    CallerLeft,
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

impl Connection {
    async fn run(mut self) {
        let (code, reason) = match self.converse().await {
            Ok(()) => (close_code::AWAY, "the gateway is stopping"),
            Err(Fault::CallerLeft) => (close_code::NORMAL, ""),
            Err(Fault::Refused(failure) | Fault::Fatal(failure)) => {
                let failed = self.items.fail(&openai::error(&failure)["error"]);
                let _ = self.send_all(failed.into_iter().chain([error(&failure, &Value::Null)])).await;
                (
                    if failure.status == StatusCode::TOO_MANY_REQUESTS {
                        close_code::AGAIN
                    } else {
                        close_code::ERROR
                    },
                    failure.code,
                )
            }
        };
        self.stream = None;
        // Closing with unread messages would reset the connection, and the caller might lose the last events.
        let close = async {
            let _ = self.socket.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await;
            while let Some(Ok(_)) = self.socket.recv().await {}
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), close).await;
    }

    /// Until the gateway stops.
    async fn converse(&mut self) -> Result<(), Fault> {
        self.send(self.session.event("created")).await?;
        let (mut heard, mut pinged) = (tokio::time::Instant::now(), false);
        loop {
            tokio::select! {
                biased;
                () = self.gateway.stop.cancelled() => return self.finish_stream().await,
                event = next_event(&mut self.stream) => self.pass_on(event).await?,
                message = self.socket.recv() => {
                    match message {
                        Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                        Some(Ok(Message::Close(_)) | Err(_)) | None => return Err(Fault::CallerLeft),
                        Some(Ok(message)) => self.answer(&message.into_data()).await?,
                    }
                    (heard, pinged) = (tokio::time::Instant::now(), false);
                }
                () = tokio::time::sleep_until(heard + QUIET) => {
                    if pinged {
                        return Err(Fault::CallerLeft);
                    }
                    self.write(Message::Ping("".into())).await?;
                    (heard, pinged) = (tokio::time::Instant::now(), true);
                }
            }
        }
    }

    async fn answer(&mut self, message: &[u8]) -> Result<(), Fault> {
        let event: Value = serde_json::from_slice(message).unwrap_or_default();
        match self.apply(&event).await {
            Err(Fault::Refused(failure)) => self.send(error(&failure, &event["event_id"])).await,
            outcome => outcome,
        }
    }

    async fn apply(&mut self, event: &Value) -> Result<(), Fault> {
        match event["type"].as_str() {
            Some(kind @ ("session.update" | "transcription_session.update")) => {
                self.update(self.session.updated(kind, &event["session"])?).await?;
                self.send(self.session.event("updated")).await
            }
            Some("input_audio_buffer.append") => {
                let samples = event["audio"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
                let samples = samples.ok_or_else(|| {
                    Failure::bad_request(Some("audio"), "`audio` must be samples in base64")
                })?;
                if self.stream.is_none() {
                    self.stream = Some(self.open(&self.session).await.map_err(Fault::Fatal)?);
                    self.items.begin(&self.session);
                }
                self.items.append(samples.len());
                self.send_audio(&samples).await
            }
            Some(kind @ ("input_audio_buffer.commit" | "input_audio_buffer.clear")) => {
                let events =
                    if kind.ends_with("clear") { self.items.clear() } else { self.items.commit()? };
                if let Some((audio, _)) = &mut self.stream {
                    let _ = audio.commit().await;
                }
                self.send_all(events).await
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
                }
            }
        }
        self.stream = Some((audio, events));
        Ok(())
    }

    /// A worker judges the settings, so they hold only once a stream has opened with them.
    async fn update(&mut self, session: Session) -> Result<(), Fault> {
        if self.stream.is_none() || !session.has_same_stream(&self.session) {
            let opened = match self.open(&session).await {
                Err(failure) if failure.status == StatusCode::BAD_REQUEST => return Err(failure.into()),
                Err(failure) if self.stream.is_none() => return Err(Fault::Fatal(failure)),
                opened => opened,
            };
            self.finish_stream().await?;
            // A full pool now has the old stream's place.
            self.stream = Some(match opened {
                Ok(stream) => stream,
                Err(_) => self.open(&session).await.map_err(Fault::Fatal)?,
            });
            self.items.begin(&session);
        }
        self.session = session;
        Ok(())
    }

    fn open(
        &self,
        session: &Session,
    ) -> impl Future<Output = Result<(LiveAudio, LiveEvents), Failure>> + use<> {
        let (client, options) = (self.gateway.client.clone(), session.live_options());
        async move { Ok(client.live(&options).await?) }
    }

    /// The audio so far is committed and transcribed.
    async fn finish_stream(&mut self) -> Result<(), Fault> {
        let Some((audio, mut events)) = self.stream.take() else { return Ok(()) };
        drop(audio);
        while let Some(event) = events.next().await {
            self.pass_on(event).await?;
        }
        Ok(())
    }

    async fn pass_on(&mut self, event: Result<LiveEvent, whisperq_client::Error>) -> Result<(), Fault> {
        let events = self.items.follow(event.map_err(|error| Fault::Fatal(error.into()))?);
        self.send_all(events).await
    }

    async fn send_all(&mut self, events: impl IntoIterator<Item = Value>) -> Result<(), Fault> {
        for event in events {
            self.send(event).await?;
        }
        Ok(())
    }

    async fn send(&mut self, mut event: Value) -> Result<(), Fault> {
        event["event_id"] = new_id("event").into();
        self.write(Message::Text(event.to_string().into())).await
    }

    async fn write(&mut self, message: Message) -> Result<(), Fault> {
        let sent = tokio::time::timeout(QUIET, self.socket.send(message)).await;
        matches!(sent, Ok(Ok(()))).then_some(()).ok_or(Fault::CallerLeft)
    }
}

/// Without a stream it never returns.
async fn next_event(
    stream: &mut Option<(LiveAudio, LiveEvents)>,
) -> Result<LiveEvent, whisperq_client::Error> {
    match stream {
        Some((_, events)) => events
            .next()
            .await
            .unwrap_or_else(|| Err(whisperq_protocol::Error::internal("the stream has ended").into())),
        None => std::future::pending().await,
    }
}

fn error(failure: &Failure, event_id: &Value) -> Value {
    let mut event = openai::error(failure);
    (event["type"], event["error"]["event_id"]) = ("error".into(), json!(event_id.as_str()));
    event
}

fn new_id(kind: &str) -> String {
    format!("{kind}_{}", &names::new_id().replace('-', "")[..24])
}
