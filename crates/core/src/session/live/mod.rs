//! A live stream: a session that is fed a caller's bytes, and gives the protocol's events.
//!
//! The session counts from the offset at which the stream was opened, and events from the stream's start. A caller
//! that resumes sends again what one channel has settled and another has not. That is muted, so that the model
//! never hears it.

mod intake;
mod partial;

use std::collections::VecDeque;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use whisperq_audio::live::Decoder;
use whisperq_model::{Hypothesis, Window, WindowId};
use whisperq_protocol::live::{Format, Open, SILENCE_MS};
use whisperq_protocol::{
    Error, LiveEventKind, SAMPLE_RATE, SkipReason, Skipped, SpeakerState, Utterance, rounded, samples,
    seconds,
};

use super::{Action, Session, Settings};
use crate::cut::{Endpointing, STRIDE, Speech};
use crate::data::{Event, OtherLanguage, Phrase, Word};
use crate::speakers::channel_name;
use crate::speakers::live::Tracker;
use crate::transcript::language_warning;
pub use intake::{Intake, Piece};
use partial::Partials;

/// The seconds of audio that are worth feeding at once.
pub const PIECE_S: Range<f64> = STRIDE as f64 / SAMPLE_RATE as f64 / 2.0..8.0;
/// An `alive` event is sent when this many more seconds are settled and no other event has said so.
const ALIVE_S: f64 = 10.0;
const MAX_WARNINGS: usize = 20;

pub enum Output {
    /// Run this window, and give its hypothesis to `on_result`.
    Submit(WindowId, Window),
    /// Run the speaker models on these samples, and give their pieces to `on_pieces`.
    FindVoices(WindowId, Arc<[f32]>),
    /// An event, and the offset that is settled with it.
    Event(LiveEventKind, u64),
    /// All is final, and the stream has this many seconds.
    Done(f64),
}

/// Offsets count bytes from the start of the stream.
pub struct Stream {
    session: Session,
    endpointing: Endpointing,
    decoder: Decoder,
    format: Format,
    /// The offset at which the stream was opened, and that of the audio so far.
    start: u64,
    fed: u64,
    channels: Vec<Channel>,
    word_timestamps: bool,
    /// With speakers. Set it before the first audio.
    pub speakers: Option<Tracker>,
    /// Without speakers, the names of the channels, if they have any.
    channel_names: Vec<String>,
    /// The channel whose partial is running.
    partial_channel: Option<usize>,
    /// The latest event's offset.
    reported: u64,
    /// The caller waits to hear that these offsets are settled: those of commits, and of the ends of speech.
    awaited: Vec<u64>,
    outputs: VecDeque<Output>,
    pub warnings: Vec<String>,
}

/// Times are the session's.
#[derive(Default)]
struct Channel {
    /// Up to when `speech_started` events account for speech.
    announced_until: f64,
    /// Sound without a voice since the last commit, which is reported if nothing else answers the next.
    unvoiced: Option<Skipped>,
    /// There has been a final or a `skipped` since the last commit.
    is_answered: bool,
    /// The end of the last final.
    final_until: f64,
    settled: f64,
    partials: Partials,
    /// The caller has a partial that no final has replaced.
    shows_partial: bool,
}

impl Stream {
    pub fn new(mut settings: Settings, open: &Open) -> Self {
        let pause_ms = if open.silence_ms == 0 { SILENCE_MS } else { open.silence_ms };
        let endpointing = Endpointing { pause: samples(pause_ms as f64 / 1000.0), cuts: open.silence_ms > 0 };
        settings.cutting.split = open.format.channels > 1;
        settings.finds_voices = open.options.speaker_count(settings.cutting.split).is_some();
        let channel = |index: usize| {
            let given = open.final_until.get(index).copied().unwrap_or(0.0);
            Channel { final_until: (given - open.format.seconds(open.offset)).max(0.0), ..Channel::default() }
        };
        let channels: Vec<Channel> = (0..open.format.channels).map(channel).collect();
        let mut session = Session::with_endpointing(settings, Some(endpointing));
        session.channels.muted_until = channels.iter().map(|channel| samples(channel.final_until)).collect();
        session.planner.speaking =
            (0..).zip(&open.last_language).filter_map(|(index, last)| Some((index, (*last)?))).collect();
        Self {
            session,
            endpointing,
            decoder: Decoder::new(open.format),
            format: open.format,
            start: open.offset,
            fed: open.offset,
            channels,
            word_timestamps: open.options.word_timestamps == Some(true),
            speakers: None,
            channel_names: open.options.speaker_names.clone().unwrap_or_default(),
            partial_channel: None,
            reported: open.offset,
            awaited: Vec::new(),
            outputs: VecDeque::new(),
            warnings: Vec::new(),
        }
    }

    /// This and `partial` are the slow calls: they detect the voice.
    pub fn feed(&mut self, piece: Piece) -> Result<(), Error> {
        match piece {
            Piece::Audio(bytes) => {
                self.session.push(&self.decoder.push(&bytes)?);
                self.fed += bytes.len() as u64;
            }
            Piece::Commit(offset) => self.commit(offset),
            Piece::End => {
                self.session.push(&self.decoder.flush());
                self.session.end();
            }
        }
        while let Some(span) = self.session.channels.next() {
            // The audio that the channel's partials were made of has changed.
            self.channels[span.channel].partials = Partials::default();
            self.session.begin(span);
        }
        let found: Vec<_> = self.session.channels.endpointers().map(|it| take(&mut it.found)).collect();
        for (channel, found) in found.into_iter().enumerate() {
            for Speech { at, started } in found {
                if !started && self.endpointing.cuts {
                    self.awaited.push(self.offset_of(seconds(at)));
                }
                self.announce(channel, seconds(at), started);
            }
        }
        Ok(())
    }

    fn commit(&mut self, offset: u64) {
        // One sample more, so that the offset which the commit settles is not rounded down to before it.
        let sample = samples(self.format.seconds(offset.saturating_sub(self.start))) + 1;
        let channels = &mut self.session.channels;
        if sample > channels.length {
            channels.push(&self.decoder.flush());
        }
        let at = if offset < self.fed { sample.min(channels.length) } else { channels.length };
        channels.endpointers().for_each(|endpointer| endpointer.commits.push_back(at));
        self.awaited.push(offset);
    }

    fn announce(&mut self, channel: usize, time: f64, started: bool) {
        self.channels[channel].announced_until = if started { f64::MAX } else { time };
        let at = rounded(self.time(time));
        self.emit(match started {
            true => LiveEventKind::SpeechStarted { at, channel },
            false => LiveEventKind::SpeechStopped { at, channel },
        });
    }

    /// The pause that would end an utterance which is going on. `None` if there is none, or if only a commit ends it.
    pub fn open_pause(&self) -> Option<Duration> {
        let Endpointing { pause, cuts } = self.endpointing;
        (cuts && self.session.channels.is_open()).then(|| Duration::from_secs_f64(seconds(pause)))
    }

    pub fn on_result(&mut self, id: WindowId, hypothesis: Hypothesis) {
        self.session.on_result(id, hypothesis);
    }

    pub fn on_pieces(&mut self, id: WindowId, pieces: Vec<whisperq_model::Piece>) {
        self.session.on_pieces(id, pieces);
    }

    /// `None` until something is fed or a result comes.
    pub fn poll(&mut self) -> Option<Output> {
        while self.outputs.is_empty() {
            match self.session.poll() {
                Some(Action::Submit(id, window)) => return Some(Output::Submit(id, window)),
                Some(Action::FindVoices(id, samples)) => return Some(Output::FindVoices(id, samples)),
                Some(Action::Emit(event)) => self.settle(event),
                Some(Action::Done) => return Some(Output::Done(rounded(self.format.seconds(self.fed)))),
                // A stream never needs models: it opens only once they have been loaded, or have failed to.
                Some(Action::NeedAudio | Action::NeedModels) | None => {
                    let settled = self.settled();
                    let answered = self.awaited.extract_if(.., |offset| *offset <= settled).count();
                    let is_due = answered > 0 || self.format.seconds(settled - self.reported) >= ALIVE_S;
                    return (is_due && settled > self.reported).then(|| self.alive());
                }
            }
        }
        self.outputs.pop_front()
    }

    pub fn alive(&mut self) -> Output {
        self.reported = self.settled();
        Output::Event(LiveEventKind::Alive, self.reported)
    }

    /// Whether a final is waiting for the engine.
    pub fn is_waiting(&self) -> bool {
        !self.session.is_idle()
    }

    /// The channel that most needs a partial, if one does and none is running.
    pub fn due_partial(&self) -> Option<usize> {
        let is_due = |index: &usize| {
            let utterance = self.session.channels.utterance(*index);
            utterance.is_some_and(|utterance| self.channels[*index].partials.is_due(&utterance))
        };
        let due = (0..self.channels.len()).filter(is_due);
        let first = due.min_by_key(|index| self.channels[*index].partials.reached);
        first.filter(|_| self.partial_channel.is_none() && !self.is_waiting())
    }

    /// Give the window's hypothesis, or `None` if it was not run, to `on_partial`.
    pub fn partial(&mut self, channel: usize) -> Option<Window> {
        let Session { channels, planner, .. } = &mut self.session;
        let utterance = channels.utterance(channel)?;
        self.channels[channel].partials.reached = utterance.end;
        let span = channels.peek(channel, utterance)?;
        self.partial_channel = Some(channel);
        Some(self.channels[channel].partials.begin(span, planner.expected(channel), &planner.routes))
    }

    /// False once the utterance of the partial that is running has been cut.
    pub fn wants_partial(&self) -> bool {
        self.partial_channel.is_some_and(|channel| self.channels[channel].partials.reached > 0)
    }

    pub fn on_partial(&mut self, hypothesis: Option<Hypothesis>) {
        let Some((channel, hypothesis)) = self.partial_channel.take().zip(hypothesis) else { return };
        let Some(mut event) = self.channels[channel].partials.finish(hypothesis, self.session.routes())
        else {
            return;
        };
        self.session.style.apply(&mut event);
        if let Some(first) = event.phrases.first() {
            self.channels[channel].shows_partial = true;
            self.emit_partial(text(&event.phrases), first.start, channel);
        }
    }

    fn emit_partial(&mut self, text: String, start: f64, channel: usize) {
        self.emit(LiveEventKind::Partial { text, start: rounded(self.time(start)), channel });
    }

    fn settle(&mut self, event: Event) {
        self.warn(&event);
        let skipped = self.channels[event.channel].skipped(&event);
        let Event { mut phrases, pieces, until, channel, voice_end, .. } = event;
        if let Some(speakers) = &mut self.speakers {
            phrases = speakers.label(channel, pieces, phrases);
        } else if !self.channel_names.is_empty() {
            phrases
                .iter_mut()
                .for_each(|phrase| phrase.speaker = Some(channel_name(&self.channel_names, channel)));
        }
        // A faint voice is announced once it has given words, unless later speech has been.
        if let Some((first, last)) = phrases.first().zip(phrases.last())
            && first.start >= self.channels[channel].announced_until
        {
            self.announce(channel, first.start, true);
            self.announce(channel, last.end, false);
        }
        let is_answer = !phrases.is_empty() || voice_end.is_some() || skipped.is_some();
        // A final replaces the partial, and speech that has given no text takes it back.
        if is_answer && take(&mut self.channels[channel].shows_partial) && phrases.is_empty() {
            self.emit_partial(String::new(), until, channel);
        }
        let mut utterances = phrases.chunk_by(|a, b| a.language == b.language && a.speaker == b.speaker);
        let last = utterances.next_back();
        let state = last.and(self.speakers.as_ref()).map(Tracker::state);
        utterances.for_each(|phrases| self.emit_final(phrases, channel, None, state.clone()));
        // The offset passes audio only with its last final, so that a caller that misses one still has its audio.
        self.channels[channel].settled = self.channels[channel].settled.max(until);
        if let Some(phrases) = last {
            self.emit_final(phrases, channel, voice_end, state);
        } else if let Some(Skipped { start, end, reason, .. }) = skipped {
            let [start, end] = [start, end].map(|time| rounded(self.time(time)));
            self.emit(LiveEventKind::Skipped { start, end, reason, channel });
        }
    }

    /// The session's own warnings have its times, and not the stream's.
    fn warn(&mut self, event: &Event) {
        if !event.warnings.is_empty() || event.skipped.iter().any(|it| it.reason == SkipReason::Doubtful) {
            let [from, to] = [self.channels[event.channel].settled, event.until].map(|time| self.time(time));
            self.warnings.push(format!(
                "the model was unsure of a voice between {from:.1} s and {to:.1} s, so words may be missing"
            ));
        }
        for OtherLanguage { time, .. } in event.other_languages.iter().filter(|it| it.language.is_none()) {
            self.warnings.push(language_warning(&(self.time(time.start)..self.time(time.end)), None));
        }
        self.warnings.truncate(MAX_WARNINGS);
    }

    /// A final reaches to the end of the voice, because a stream that is resumed is muted up to the final's end.
    fn emit_final(
        &mut self,
        phrases: &[Phrase],
        channel: usize,
        voice_end: Option<f64>,
        state: Option<SpeakerState>,
    ) {
        let start = phrases[0].start.max(self.channels[channel].final_until);
        let end = phrases.iter().map(|phrase| phrase.end).chain(voice_end).fold(start, f64::max);
        self.channels[channel].final_until = end;
        let speaker = phrases[0].speaker.as_deref().map(str::to_owned);
        let word = |word: &Word| {
            let [from, to] = [word.start, word.end].map(|time| self.time(time.clamp(start, end)));
            let mut word = whisperq_protocol::Word::new(&word.text, from..to, word.probability.into(), None);
            word.speaker.clone_from(&speaker);
            word
        };
        let mut utterance = Utterance::default();
        utterance.text = text(phrases);
        utterance.start = rounded(self.time(start));
        utterance.end = rounded(self.time(end));
        utterance.language = phrases[0].language.code().to_owned();
        utterance.language_holds = self.session.language() == Some(phrases[0].language);
        utterance.confidence = rounded(mean_logprob(phrases).exp().into());
        utterance.channel = channel;
        utterance.words =
            self.word_timestamps.then(|| phrases.iter().flat_map(|it| &it.words).map(word).collect());
        utterance.speaker = speaker;
        utterance.speaker_state = state;
        self.emit(LiveEventKind::Final(utterance));
    }

    fn emit(&mut self, kind: LiveEventKind) {
        self.reported = self.settled();
        self.outputs.push_back(Output::Event(kind, self.reported));
    }

    fn settled(&self) -> u64 {
        self.offset_of(self.channels.iter().map(|channel| channel.settled).fold(f64::MAX, f64::min))
    }

    fn offset_of(&self, time: f64) -> u64 {
        self.fed.min(self.start + self.format.bytes(time))
    }

    fn time(&self, time: f64) -> f64 {
        self.format.seconds(self.start) + time
    }
}

impl Channel {
    /// What to report for an utterance that got no words, or for a commit whose sound had no utterance.
    fn skipped(&mut self, event: &Event) -> Option<Skipped> {
        let joined = |mut first: Skipped, next: Skipped| {
            first.start = first.start.min(next.start);
            first.end = first.end.max(next.end);
            first
        };
        let is_unvoiced = |it: &Skipped| matches!(it.reason, SkipReason::NoSpeech | SkipReason::Echo);
        let (unvoiced, voiced): (Vec<_>, Vec<_>) = event.skipped.iter().cloned().partition(is_unvoiced);
        self.unvoiced = self.unvoiced.take().into_iter().chain(unvoiced).reduce(joined);
        let wordless = voiced.into_iter().reduce(joined).filter(|_| event.phrases.is_empty());
        self.is_answered |= wordless.is_some() || !event.phrases.is_empty();
        if !event.closes {
            return wordless;
        }
        let is_answered = take(&mut self.is_answered);
        wordless.or(self.unvoiced.take().filter(|_| !is_answered))
    }
}

fn text(phrases: &[Phrase]) -> String {
    phrases.iter().map(Phrase::text).collect::<String>().trim().to_owned()
}

fn mean_logprob(phrases: &[Phrase]) -> f32 {
    let statistics = || phrases.iter().map(Phrase::statistics);
    let total: f32 = statistics().map(|each| each.avg_logprob * each.tokens.len() as f32).sum();
    let tokens: usize = statistics().map(|each| each.tokens.len()).sum();
    total / tokens.max(1) as f32
}
