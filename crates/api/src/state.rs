//! What a caller keeps so that another worker can go on: the audio that is not settled, and how far the text is.

use std::collections::VecDeque;

use serde_json::{Value, json};
use whisperq_protocol::live::Format;
use whisperq_protocol::{LiveEvent, LiveEventKind, SpeakerState, names, rounded};

use crate::handles::{Input, LiveOptions};

/// The most commits that may be unsettled. This stays well under a worker's own limit.
const MAX_COMMITS: usize = 500;

#[derive(Default)]
pub struct ResumeState {
    pub options: LiveOptions,
    /// The stream's offset of the first byte in `audio`.
    pub offset: u64,
    pub audio: VecDeque<u8>,
    /// The offsets of the commits after `offset`.
    pub commits: VecDeque<u64>,
    pub ended: bool,
    channels: Vec<Channel>,
    speaker_state: Option<SpeakerState>,
    seq: u64,
}

#[derive(Clone, Default)]
struct Channel {
    final_until: f64,
    /// The language of the channel's last final.
    language: Option<String>,
    is_speaking: bool,
    /// When `is_speaking` last changed.
    changed_at: f64,
}

impl ResumeState {
    pub fn new(mut options: LiveOptions) -> Self {
        options.options.id.get_or_insert_with(names::new_id);
        let channels = vec![Channel::default(); options.channels.into()];
        Self { options, channels, ..Self::default() }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.audio.len() as u64
    }

    fn format(&self) -> Format {
        let LiveOptions { encoding, sampling_rate, channels, .. } = self.options;
        Format { encoding, rate: sampling_rate as usize, channels: channels.into() }
    }

    pub fn has_room(&self) -> bool {
        !self.ended
            && self.format().seconds(self.audio.len() as u64) < whisperq_protocol::live::MAX_AHEAD_S
            && self.commits.len() < MAX_COMMITS
    }

    /// The last event, if there is nothing left for a worker to do.
    pub fn done(&mut self) -> Option<LiveEvent> {
        let kind = LiveEventKind::Done {
            duration: rounded(self.format().seconds(self.offset)),
            warnings: Vec::new(),
        };
        let done = LiveEvent::new(self.options.options.id.as_deref()?, 0, self.offset, kind);
        (self.ended && self.audio.is_empty()).then(|| self.accept(done))?
    }

    /// `None` is the end of the audio.
    pub fn add(&mut self, input: Option<Input>) {
        match input {
            Some(Input::Audio(bytes)) => self.audio.extend(bytes),
            Some(Input::Commit) => {
                let at = self.end() - self.end() % self.format().frame_bytes();
                self.commits.extend((at > *self.commits.back().unwrap_or(&self.offset)).then_some(at));
            }
            None => self.ended = true,
        }
    }

    /// The fields that open the stream where it stands, but for `events`.
    pub fn opening(&self) -> Value {
        let LiveOptions { encoding, sampling_rate, channels, partials, silence_ms, options } = &self.options;
        let final_until: Vec<f64> = self.channels.iter().map(|channel| channel.final_until).collect();
        let last_language: Vec<_> = self.channels.iter().map(|channel| &channel.language).collect();
        let own = json!({
            "encoding": encoding, "sampling_rate": sampling_rate, "channels": channels,
            "partials": partials, "silence_ms": silence_ms, "offset": self.offset, "final_until": final_until,
        });
        let mut opening = json!(options);
        own.as_object().into_iter().flatten().for_each(|(name, value)| opening[name] = value.clone());
        if last_language.iter().any(|language| language.is_some()) {
            opening["last_language"] = json!(last_language);
        }
        if let Some(state) = &self.speaker_state {
            opening["speaker_state"] = json!(state);
        }
        opening
    }

    /// Returns the event for the caller, unless it repeats one from the worker before.
    pub fn accept(&mut self, mut event: LiveEvent) -> Option<LiveEvent> {
        let settled = event.offset.clamp(self.offset, self.end());
        let has_moved = settled > self.offset;
        self.audio.drain(..(settled - self.offset) as usize);
        self.commits.retain(|commit| *commit > settled);
        self.offset = settled;
        let mut set_speaking =
            |channel: usize, is_speaking: bool, at: f64| match self.channels.get_mut(channel) {
                Some(channel) if channel.is_speaking != is_speaking && channel.changed_at <= at => {
                    channel.is_speaking = is_speaking;
                    channel.changed_at = at;
                    true
                }
                _ => false,
            };
        let is_new = match &event.kind {
            LiveEventKind::SpeechStarted { at, channel } => set_speaking(*channel, true, *at),
            LiveEventKind::SpeechStopped { at, channel } => set_speaking(*channel, false, *at),
            LiveEventKind::Final(utterance) => {
                let channel = self.channels.get_mut(utterance.channel)?;
                channel.final_until = utterance.end;
                channel.language = Some(utterance.language.clone());
                self.speaker_state = utterance.speaker_state.clone().or(self.speaker_state.take());
                true
            }
            LiveEventKind::Alive => false,
            _ => true,
        };
        if !is_new {
            event.kind = has_moved.then_some(LiveEventKind::Alive)?;
        }
        self.seq += 1;
        event.seq = self.seq;
        Some(event)
    }
}
