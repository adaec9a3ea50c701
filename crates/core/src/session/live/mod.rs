//! A live stream: a session that is fed a caller's bytes, and gives the protocol's events.
//!
//! The session counts from the offset at which the stream was opened, and events from the stream's start. A caller
//! that resumes sends again what one channel has settled and another has not. That is muted, so that the model
//! never hears it.

mod intake;
mod partial;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use whisperq_audio::live::Decoder;
use whisperq_model::{Hypothesis, Window, WindowId};
use whisperq_protocol::live::{Format, Open, SILENCE_MS};
use whisperq_protocol::{
    Error, LiveEventKind, SAMPLE_RATE, SkipReason, Skipped, Utterance, Word, rounded, samples, seconds,
};

use super::endpoint::{self, Speech};
use super::{Action, Endpointing, Event, Session, Settings};
use crate::transcript::{Phrase, language_warning};
pub use intake::{Intake, Piece};
use partial::Partials;

/// The audio that is worth feeding at once, at least and at most.
pub const PIECE_S: Range<f64> = endpoint::STRIDE as f64 / SAMPLE_RATE as f64 / 2.0..8.0;
/// The caller is told when this much more is settled, if there is nothing else to tell.
const NEWS_S: f64 = 10.0;
const MAX_WARNINGS: usize = 20;

pub enum Output {
    /// Run this window, and give its hypothesis to `on_result`.
    Submit(WindowId, Window),
    /// With its offset.
    Event(LiveEventKind, u64),
    /// All is final, and the stream has this many seconds.
    Done(f64),
}

pub struct Stream {
    session: Session,
    decoder: Decoder,
    format: Format,
    /// The offset at which it was opened, and that of the audio so far.
    start: u64,
    fed: u64,
    /// In each channel.
    samples: usize,
    channels: Vec<Channel>,
    words: bool,
    /// The channel whose partial is running.
    drafting: Option<usize>,
    /// The latest offset that was given.
    told: u64,
    /// The caller waits to hear that these offsets are settled: those of commits, and of the ends of speech.
    awaited: VecDeque<u64>,
    outputs: VecDeque<Output>,
    pub warnings: Vec<String>,
}

/// Times and samples are the session's.
#[derive(Default)]
struct Channel {
    /// Up to when its `speech_started` events account for speech.
    announced_until: f64,
    /// Sound without a voice since its last commit, if nothing has answered that commit yet.
    passed_over: Option<Skipped>,
    /// It has had a final or a `skipped` since its last commit.
    is_answered: bool,
    /// The end of its last final.
    final_until: f64,
    settled: f64,
    partials: Partials,
    /// The caller has a partial that no final has replaced.
    shows_partial: bool,
}

impl Stream {
    pub fn new(mut settings: Settings, open: &Open) -> Self {
        let pause_ms = if open.silence_ms == 0 { SILENCE_MS } else { open.silence_ms };
        settings.cutting.live =
            Some(Endpointing { pause: samples(pause_ms as f64 / 1000.0), cuts: open.silence_ms > 0 });
        settings.cutting.split = open.format.channels > 1;
        let channel = |index: usize| {
            let given = open.final_until.get(index).copied().unwrap_or(0.0);
            let final_until = (given - open.format.seconds(open.offset)).max(0.0);
            Channel { final_until, ..Channel::default() }
        };
        let (channels, mut session) =
            (Vec::from_iter((0..open.format.channels).map(channel)), Session::new(settings));
        session.cutter.muted_until = channels.iter().map(|channel| samples(channel.final_until)).collect();
        session.speaking =
            (0..).zip(&open.last_language).filter_map(|(index, last)| Some((index, (*last)?))).collect();
        Self {
            session,
            decoder: Decoder::new(open.format),
            format: open.format,
            start: open.offset,
            fed: open.offset,
            samples: 0,
            channels,
            words: open.options.word_timestamps == Some(true),
            drafting: None,
            told: open.offset,
            awaited: VecDeque::new(),
            outputs: VecDeque::new(),
            warnings: Vec::new(),
        }
    }

    /// This and `partial` are the slow calls: they detect the voice.
    pub fn feed(&mut self, piece: Piece) -> Result<(), Error> {
        // One sample more, so that the offset which it settles is not rounded down to before it.
        let (format, start) = (self.format, self.start);
        let sample_of = |offset: u64| samples(format.seconds(offset.saturating_sub(start))) + 1;
        let channels = match &piece {
            Piece::Audio(bytes) => self.decoder.push(bytes)?,
            Piece::Commit(offset) if sample_of(*offset) <= self.samples => Vec::new(),
            Piece::Commit(_) | Piece::End => self.decoder.flush(),
        };
        self.samples += channels.first().map_or(0, Vec::len);
        self.session.push(&channels);
        match piece {
            Piece::Audio(bytes) => self.fed += bytes.len() as u64,
            Piece::Commit(offset) => {
                self.session.cutter.commit(if offset < self.fed { sample_of(offset) } else { self.samples });
                self.awaited.push_back(offset);
            }
            Piece::End => self.session.end(),
        }
        while self.session.cut() {
            // What a partial was made of has changed.
            let channel = self.session.spans.back().map_or(0, |open| open.span.channel);
            self.channels[channel].partials = Partials::default();
        }
        for Speech { channel, at, started } in self.session.cutter.speech() {
            if !started && self.session.settings.cutting.live.is_some_and(|live| live.cuts) {
                self.awaited.push_back(self.offset_of(seconds(at)));
            }
            self.announce(channel, seconds(at), started);
        }
        Ok(())
    }

    fn announce(&mut self, channel: usize, time: f64, started: bool) {
        self.channels[channel].announced_until = if started { f64::MAX } else { time };
        let at = rounded(self.time(time));
        self.tell(if started {
            LiveEventKind::SpeechStarted { at, channel }
        } else {
            LiveEventKind::SpeechStopped { at, channel }
        });
    }

    /// The pause that would end an utterance which is going on. `None` if there is none, or if only a commit ends it.
    pub fn open_pause(&self) -> Option<Duration> {
        let live =
            self.session.settings.cutting.live.filter(|live| live.cuts && self.session.cutter.is_open())?;
        Some(Duration::from_secs_f64(seconds(live.pause)))
    }

    pub fn on_result(&mut self, id: WindowId, hypothesis: Hypothesis) {
        self.session.on_result(id, hypothesis);
    }

    /// `None` until something is fed or a result comes.
    pub fn poll(&mut self) -> Option<Output> {
        while self.outputs.is_empty() {
            match self.session.poll() {
                Some(Action::Submit(id, window)) => return Some(Output::Submit(id, window)),
                Some(Action::Emit(event)) => self.settle(event),
                // A worker has all its models before it takes a stream.
                Some(Action::NeedModels) => self.session.settings.routes.has_more = false,
                Some(Action::Done) => return Some(Output::Done(rounded(self.format.seconds(self.fed)))),
                Some(Action::NeedAudio) | None => {
                    let settled = self.settled();
                    let count = self.awaited.len();
                    self.awaited.retain(|offset| *offset > settled);
                    let is_news =
                        self.awaited.len() < count || self.format.seconds(settled - self.told) >= NEWS_S;
                    return (is_news && settled > self.told).then(|| self.alive());
                }
            }
        }
        self.outputs.pop_front()
    }

    pub fn alive(&mut self) -> Output {
        self.told = self.settled();
        Output::Event(LiveEventKind::Alive, self.told)
    }

    /// Whether a final is waiting for the engine.
    pub fn is_waiting(&self) -> bool {
        !self.session.spans.is_empty()
    }

    /// The channel that most needs a partial, if one does and none is running.
    pub fn due_partial(&self) -> Option<usize> {
        let is_due = |(index, channel): &(usize, &Channel)| {
            self.session.cutter.utterance(*index).is_some_and(|utterance| channel.partials.is_due(&utterance))
        };
        let due = self
            .channels
            .iter()
            .enumerate()
            .filter(is_due)
            .min_by_key(|(_, channel)| channel.partials.reached);
        due.filter(|_| self.drafting.is_none() && !self.is_waiting()).map(|(index, _)| index)
    }

    /// Give its hypothesis, or `None` if it was not run, to `on_partial`.
    pub fn partial(&mut self, channel: usize) -> Option<Window> {
        let Self { session, channels, .. } = self;
        channels[channel].partials.reached = session.cutter.utterance(channel)?.end;
        let span = session.cutter.peek(channel)?;
        self.drafting = Some(channel);
        Some(channels[channel].partials.begin(span, session.expected(channel), &session.settings))
    }

    /// False once the utterance of the partial that is running has been cut.
    pub fn wants_partial(&self) -> bool {
        self.drafting.is_some_and(|channel| self.channels[channel].partials.reached > 0)
    }

    pub fn on_partial(&mut self, hypothesis: Option<Hypothesis>) {
        let Some((channel, hypothesis)) = self.drafting.take().zip(hypothesis) else { return };
        if let Some((text, start)) =
            self.channels[channel].partials.finish(hypothesis, &self.session.settings)
        {
            self.channels[channel].shows_partial = true;
            self.tell(LiveEventKind::Partial { text, start: rounded(self.time(start)), channel });
        }
    }

    fn settle(&mut self, event: Event) {
        self.warn(&event);
        let skipped = self.skipped(&event);
        let Event { phrases, until, channel, voice_end, .. } = event;
        // A faint voice is announced once it has given words, unless later speech has been.
        if let Some((first, last)) = phrases.first().zip(phrases.last())
            && first.start >= self.channels[channel].announced_until
        {
            self.announce(channel, first.start, true);
            self.announce(channel, last.end, false);
        }
        // A partial of speech that has given no text is taken back.
        if phrases.is_empty()
            && (voice_end.is_some() || skipped.is_some())
            && self.channels[channel].shows_partial
        {
            self.channels[channel].shows_partial = false;
            self.tell(LiveEventKind::Partial {
                text: String::new(),
                start: rounded(self.time(until)),
                channel,
            });
        }
        if let Some(Skipped { start, end, reason, .. }) = skipped {
            let [start, end] = [start, end].map(|time| rounded(self.time(time)));
            self.channels[channel].settled = self.channels[channel].settled.max(until);
            self.tell(LiveEventKind::Skipped { start, end, reason, channel });
        }
        let mut utterances = phrases.chunk_by(|a, b| a.language == b.language).peekable();
        while let Some(phrases) = utterances.next() {
            let is_last = utterances.peek().is_none();
            let utterance = self.utterance(phrases, channel, voice_end.filter(|_| is_last));
            // The offset passes a final only with that final, so that a caller that misses it still has its audio.
            if is_last {
                self.channels[channel].settled = self.channels[channel].settled.max(until);
            }
            self.channels[channel].shows_partial = false;
            self.tell(LiveEventKind::Final(utterance));
        }
        self.channels[channel].settled = self.channels[channel].settled.max(until);
    }

    /// The session's own warnings have its times, and not the stream's.
    fn warn(&mut self, event: &Event) {
        if !event.warnings.is_empty()
            || event.skipped.iter().any(|skipped| skipped.reason == SkipReason::Doubtful)
        {
            let [from, to] = [self.channels[event.channel].settled, event.until].map(|time| self.time(time));
            self.warnings.push(format!(
                "the model was unsure of a voice between {from:.1} s and {to:.1} s, so words may be missing"
            ));
        }
        for (time, _) in event.other_languages.iter().filter(|(_, language)| language.is_none()) {
            self.warnings.push(language_warning(&(self.time(time.start)..self.time(time.end)), None));
        }
        self.warnings.truncate(MAX_WARNINGS);
    }

    /// What stands for an utterance that got no words, or for a commit whose sound had no utterance.
    fn skipped(&mut self, event: &Event) -> Option<Skipped> {
        let channel = &mut self.channels[event.channel];
        let joined = |mut first: Skipped, next: Skipped| {
            (first.start, first.end) = (first.start.min(next.start), first.end.max(next.end));
            first
        };
        let (unheard, heard): (Vec<_>, Vec<_>) = event
            .skipped
            .iter()
            .cloned()
            .partition(|it| matches!(it.reason, SkipReason::NoSpeech | SkipReason::Echo));
        channel.passed_over = channel.passed_over.take().into_iter().chain(unheard).reduce(joined);
        let wordless = heard.into_iter().reduce(joined).filter(|_| event.phrases.is_empty());
        channel.is_answered |= wordless.is_some() || !event.phrases.is_empty();
        if !event.closes {
            return wordless;
        }
        let is_answered = std::mem::take(&mut channel.is_answered);
        let passed_over = channel.passed_over.take().filter(|_| !is_answered);
        wordless.or(passed_over)
    }

    /// It reaches to the end of the voice, because a stream that is resumed is muted up to its end.
    fn utterance(&mut self, phrases: &[Phrase], channel: usize, voice_end: Option<f64>) -> Utterance {
        let start = phrases[0].start.max(self.channels[channel].final_until);
        let end = phrases.iter().map(|phrase| phrase.end).chain(voice_end).fold(start, f64::max);
        self.channels[channel].final_until = end;
        let word = |word: &crate::transcript::Word| {
            let [from, to] = [word.start, word.end].map(|time| self.time(time.clamp(start, end)));
            Word::new(&word.text, from..to, word.probability.into(), None)
        };
        let mut utterance = Utterance::default();
        utterance.text = phrases.iter().map(Phrase::text).collect::<String>().trim().to_owned();
        (utterance.start, utterance.end) = (rounded(self.time(start)), rounded(self.time(end)));
        utterance.language = phrases[0].language.code().to_owned();
        utterance.language_holds = self.session.language == Some(phrases[0].language);
        utterance.confidence = rounded(mean_logprob(phrases).exp().into());
        utterance.channel = channel;
        utterance.words =
            self.words.then(|| phrases.iter().flat_map(|phrase| &phrase.words).map(word).collect());
        utterance
    }

    fn tell(&mut self, kind: LiveEventKind) {
        self.told = self.settled();
        self.outputs.push_back(Output::Event(kind, self.told));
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

fn mean_logprob(phrases: &[Phrase]) -> f32 {
    let statistics = || phrases.iter().map(Phrase::statistics);
    let total: f32 = statistics().map(|each| each.avg_logprob * each.tokens.len() as f32).sum();
    let tokens: usize = statistics().map(|each| each.tokens.len()).sum();
    total / tokens.max(1) as f32
}
