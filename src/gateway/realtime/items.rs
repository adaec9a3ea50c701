//! A Realtime session's items. Each is the audio up to a pause or a commit, and gets the finals that begin in it.

use std::collections::VecDeque;

use axum::http::StatusCode;
use serde_json::{Value, json};
use whisperq_core::transcript::Settler;
use whisperq_protocol::{LiveEvent, LiveEventKind};

use super::session::Session;
use super::wire::new_id;
use crate::gateway::common::Failure;
use crate::gateway::openai::bodies::SpokenLanguage;
use crate::gateway::openai::models::Alias;

const TRANSCRIPTION: &str = "conversation.item.input_audio_transcription";
/// An event's times are rounded.
const ROUNDING_S: f64 = 0.002;

/// Times are seconds in the current stream.
#[derive(Default)]
pub struct Items {
    /// The settings of the current stream.
    session: Option<Session>,
    /// The audio of the earlier streams.
    earlier_s: f64,
    bytes: u64,
    settled_s: f64,
    /// Items that have ended and are not yet final, in order.
    ended: VecDeque<Item>,
    open: Item,
    /// The id of the latest item that was committed.
    previous: Option<String>,
    /// The id of the item in which the current speech began.
    speaking: Option<String>,
}

struct Item {
    id: String,
    start: f64,
    end: f64,
    words: Settler,
    /// Those of its finals.
    languages: Vec<String>,
    /// How much of the text has gone out in deltas.
    sent: usize,
    is_cleared: bool,
}

impl Default for Item {
    fn default() -> Self {
        Self {
            id: new_id("item"),
            start: 0.0,
            end: f64::MAX,
            words: Settler::default(),
            languages: Vec::new(),
            sent: 0,
            is_cleared: false,
        }
    }
}

impl Items {
    /// The stream before, if any, is done.
    pub fn begin(&mut self, session: &Session) {
        let earlier_s = self.earlier_s + self.seconds(self.bytes);
        let previous = self.previous.take();
        *self = Self { session: Some(session.clone()), earlier_s, previous, ..Self::default() };
    }

    pub fn append(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
    }

    pub fn commit(&mut self) -> Result<Vec<Value>, Failure> {
        let end = self.seconds(self.bytes);
        if end <= self.open.start {
            let message = "there is no audio to commit";
            return Err(Failure::new(StatusCode::BAD_REQUEST, "input_audio_buffer_commit_empty", message));
        }
        Ok([self.commit_at(end), self.progress()].concat())
    }

    /// The worker has that audio already, so its text is dropped.
    pub fn clear(&mut self) -> Vec<Value> {
        let end = self.seconds(self.bytes);
        if end > self.open.start {
            self.open.is_cleared = true;
            self.end_at(end);
        }
        vec![json!({"type": "input_audio_buffer.cleared"})]
    }

    pub fn follow(&mut self, event: LiveEvent) -> Vec<Value> {
        let mut events = Vec::new();
        let earlier_s = self.earlier_s;
        let ms = |time: f64| ((earlier_s + time) * 1000.0).round() as u64;
        match event.kind {
            LiveEventKind::SpeechStarted { at, .. } if self.detects() && !self.item_at(at).is_cleared => {
                let padding = self.session.as_ref().map_or(0, |session| session.prefix_padding_ms);
                let item = self.item_at(at);
                let id = item.id.clone();
                let start = ms(at).saturating_sub(padding).max(ms(item.start));
                events.push(json!({"type": "input_audio_buffer.speech_started", "audio_start_ms": start, "item_id": id}));
                self.speaking = Some(id);
            }
            LiveEventKind::SpeechStopped { at, .. } => {
                if let Some(id) = self.speaking.take() {
                    events.push(json!({"type": "input_audio_buffer.speech_stopped", "audio_end_ms": ms(at), "item_id": id}));
                    events.extend(if id == self.open.id {
                        self.commit_at(at.min(self.seconds(self.bytes)))
                    } else {
                        Vec::new()
                    });
                }
            }
            LiveEventKind::Final(utterance) => {
                let item = self.item_at(utterance.start);
                item.words.add_final(&utterance.text);
                item.languages.push(utterance.language);
            }
            LiveEventKind::Skipped { start, .. } => self.item_at(start).words.skip(),
            LiveEventKind::Partial { text, start, .. } => self.item_at(start).words.add_partial(&text),
            LiveEventKind::Done { .. } if !self.open.words.text().is_empty() => {
                events.extend(self.commit_at(self.seconds(self.bytes)))
            }
            _ => {}
        }
        self.settled_s = self.seconds(event.offset);
        [events, self.progress()].concat()
    }

    /// The events for items that were committed and will now get no text.
    pub fn fail(&mut self, error: &Value) -> Vec<Value> {
        let failed = |item: Item| item.event("failed", "error", error.clone());
        self.ended.drain(..).filter(|item| !item.is_cleared).map(failed).collect()
    }

    fn commit_at(&mut self, end: f64) -> Vec<Value> {
        let id = self.open.id.clone();
        let previous = self.previous.replace(id.clone());
        self.end_at(end);
        let is_beta = self.session.as_ref().is_some_and(|session| session.is_beta);
        let kind = if is_beta { "conversation.item.created" } else { "conversation.item.added" };
        let item = json!({
            "id": id, "object": "realtime.item", "type": "message", "status": "completed", "role": "user",
            "content": [{"type": "input_audio", "transcript": null}],
        });
        vec![
            json!({"type": "input_audio_buffer.committed", "item_id": id, "previous_item_id": previous}),
            json!({"type": kind, "item": item, "previous_item_id": previous}),
        ]
    }

    fn end_at(&mut self, end: f64) {
        let item = std::mem::replace(&mut self.open, Item { start: end, ..Item::default() });
        self.ended.push_back(Item { end, ..item });
    }

    /// An item is complete once its audio is settled. With voice detection, its text waits for `speech_started`.
    fn progress(&mut self) -> Vec<Value> {
        let lists_languages =
            self.session.as_ref().and_then(Session::alias).is_some_and(Alias::lists_languages);
        let open =
            (!self.detects() || self.speaking.as_ref() == Some(&self.open.id)).then_some(&mut self.open);
        let mut events = Vec::new();
        for item in self.ended.iter_mut().chain(open).filter(|item| !item.is_cleared) {
            let text = item.words.text();
            if item.sent < text.len() {
                events.push(item.event("delta", "delta", text[item.sent..].into()));
                item.sent = text.len();
            }
            if item.end <= self.settled_s {
                let mut event = item.event("completed", "transcript", text.into());
                if lists_languages {
                    event["languages"] = json!(SpokenLanguage::list(&item.languages));
                }
                event["usage"] =
                    json!({"type": "duration", "seconds": whisperq_protocol::rounded(item.end - item.start)});
                events.push(event);
            }
        }
        self.ended.retain(|item| item.end > self.settled_s);
        events
    }

    fn item_at(&mut self, time: f64) -> &mut Item {
        self.ended.iter_mut().find(|item| time + ROUNDING_S < item.end).unwrap_or(&mut self.open)
    }

    fn detects(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.silence_ms.is_some())
    }

    fn seconds(&self, bytes: u64) -> f64 {
        self.session.as_ref().map_or(0.0, |session| session.format.seconds(bytes))
    }
}

impl Item {
    fn event(&self, kind: &str, field: &str, value: Value) -> Value {
        json!({"type": format!("{TRANSCRIPTION}.{kind}"), "item_id": self.id, "content_index": 0, field: value})
    }
}
