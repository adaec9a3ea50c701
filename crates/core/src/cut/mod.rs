//! The stage from voice activity to spans. It cuts around long silences, at pauses, and with an overlap where speech
//! has none. A `Limit` says how much audio the next cut may look at, and for a stream the `Endpointer` sets it.

mod endpoint;
mod limit;
mod pause;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use whisperq_audio::level::{amplitude, is_silent, normalise};
use whisperq_audio::turns::raise_quiet_turns;
use whisperq_audio::vad::{Activity, HOP, stretches};
use whisperq_protocol::{SAMPLE_RATE, SkipReason, Skipped, seconds};

use crate::data::{Buffer, Evidence, FRAMES_PER_SECOND, Span, VoiceActivity};
pub use endpoint::{Endpointer, Endpointing, STRIDE, Speech};
use limit::MIN_SILENCE;
pub use limit::{LOOKAHEAD, Limit};

/// Samples kept on both sides of a voice.
const MARGIN: usize = SAMPLE_RATE * 4 / 10;
/// Frames with a lower amplitude, -40 dB, count as silence and not as sound that was skipped.
const AUDIBLE: f32 = 0.01;

#[derive(Clone, Copy, Default)]
pub struct Cutting {
    /// The most samples in a span.
    pub window: usize,
    /// Each channel is cut by itself.
    pub split: bool,
    /// Whether spans may overlap. Two translations of one stretch cannot be matched.
    pub overlap: bool,
}

/// What a buffer begins with, in samples.
enum Cut {
    Silence(usize),
    Voice(usize),
    /// A whole window of voice, of which the next span repeats this much.
    Overlap(usize),
}

impl Cutting {
    /// The frames of silence that separate two stretches of voice. The turns of a call are short, and must not run
    /// together across the other side's.
    pub fn gap(self) -> usize {
        FRAMES_PER_SECOND * if self.split { 1 } else { 2 }
    }

    /// The first span of the audio that `voice` describes. Its `settled` is where the channel's next span begins.
    pub fn cut(self, audio: &Buffer, voice: &VoiceActivity) -> Span {
        let first = voice.frames.voiced.iter().position(|voiced| *voiced).unwrap_or(0);
        let cut = self.choose(voice, first);
        let length = if let Cut::Silence(length) | Cut::Voice(length) = cut { length } else { self.window };
        let shared = if let Cut::Overlap(shared) = cut { shared } else { 0 };
        let &Buffer { channel, offset, shared_until, .. } = audio;
        let samples = &audio.samples[..length];
        let frames = length.div_ceil(HOP);
        let time = |frames: Range<usize>| {
            seconds(offset + frames.start * HOP)..seconds(offset + length.min(frames.end * HOP))
        };
        let skipped = |marks: &[bool], reason| {
            let runs = stretches(marks, FRAMES_PER_SECOND);
            runs.into_iter().map(move |frames| Skipped::new(time(frames), reason, None, channel))
        };
        let mut echo = voice.echo.clone();
        echo.resize(frames, false);
        let settled = offset + length - shared;
        let mut span = Span { channel, offset, shared_until, settled, ..Span::default() };
        span.skipped.extend(skipped(&echo, SkipReason::Echo));
        if let Cut::Silence(_) = cut {
            let sounds =
                samples.chunks(HOP).zip(&echo).map(|(frame, echo)| !echo && amplitude(frame) > AUDIBLE);
            span.skipped.extend(skipped(&sounds.collect::<Vec<_>>(), SkipReason::NoSpeech));
            return span;
        }
        if is_silent(samples) {
            return span;
        }
        span.voiced = voice.frames.voiced[..frames].to_vec();
        let has_onset = voice.first_onset.is_some_and(|onset| onset < offset + length);
        let evidence = voice.evidence[first];
        span.evidence = if evidence == Evidence::Faint && has_onset { Evidence::Blip } else { evidence };
        span.samples = samples.into();
        let muted = Arc::make_mut(&mut span.samples);
        muted.chunks_mut(HOP).zip(echo).filter(|(_, echo)| *echo).for_each(|(frame, _)| frame.fill(0.0));
        let loudness = voice.frames.loudness(samples).unwrap_or(amplitude(samples));
        if matches!(span.evidence, Evidence::Speech | Evidence::Signal) {
            span.quiet_turns = raise_quiet_turns(muted, &span.voiced, loudness);
        }
        normalise(muted, loudness);
        let levels = &voice.frames.levels[..frames];
        let loud = pause::speech_level(levels);
        span.pauses = pause::all(levels, loud, &span.voiced, span.evidence).map(time).collect();
        if span.evidence == Evidence::Speech {
            span.silences = pause::silences(voice, frames, loud, &span.quiet_turns);
        }
        span.overlaps = shared > 0 || offset < shared_until;
        span
    }

    /// `first` is the first voiced frame.
    fn choose(self, voice: &VoiceActivity, first: usize) -> Cut {
        let VoiceActivity { range, frames: Activity { levels, voiced }, evidence, .. } = voice;
        let window = self.window;
        // Faint sound gets spans of its own, whose text is judged more strictly.
        let unlike = (first..evidence.len()).find(|at| voiced[*at] && evidence[*at] != evidence[first]);
        let stretch = stretches(&voiced[..unlike.unwrap_or(evidence.len())], self.gap()).into_iter().next();
        match stretch.map(|frames| (frames.start * HOP).saturating_sub(MARGIN)..frames.end * HOP + MARGIN) {
            None if range.len() < window + LOOKAHEAD => Cut::Silence(range.len()),
            None => Cut::Silence(window + LOOKAHEAD - MIN_SILENCE),
            Some(voice) if voice.start >= MIN_SILENCE.min(window / 2) => Cut::Silence(voice.start),
            Some(voice) if range.len() <= window.min(voice.end + MIN_SILENCE) => Cut::Voice(range.len()),
            Some(voice) if voice.end <= window => Cut::Voice(voice.end),
            Some(_) => match pause::best(voice, window / HOP) {
                Err(_) if self.overlap => Cut::Overlap(pause::overlap(levels, window)),
                Ok(frame) | Err(frame) => Cut::Voice(frame * HOP),
            },
        }
    }

    /// A span for a partial: the open utterance from the position `start`, as far as `voice` reaches.
    pub fn peek(self, audio: &Buffer, voice: &VoiceActivity, start: usize) -> Option<Span> {
        let voiced = &voice.frames.voiced;
        let onset = ((start - audio.offset) / HOP..voiced.len()).find(|at| voiced[*at])?;
        let first = onset.saturating_sub(MARGIN / HOP).max(voiced.len().saturating_sub(self.window / HOP));
        let samples = &audio.get(&voice.range)[first * HOP..];
        let activity = Activity { levels: Vec::new(), voiced: voiced[first..].to_vec() };
        let loudness = activity.loudness(samples)?;
        let mut samples: Arc<[f32]> = samples.into();
        normalise(Arc::make_mut(&mut samples), loudness);
        Some(Span {
            channel: audio.channel,
            offset: audio.offset + first * HOP,
            samples,
            voiced: activity.voiced,
            evidence: voice.evidence[onset],
            settled: voice.range.end,
            ..Span::default()
        })
    }
}
