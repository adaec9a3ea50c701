//! Holds each channel's samples, and takes them through the voice detector and the cutter.

use std::ops::Range;

use crate::cut::{Cutting, Endpointer, Endpointing, Limit};
use crate::data::{Buffer, ECHO_LEAD, FRAMES_PER_SECOND, Span};
use crate::voice::{Detection, VoiceDetector};

#[derive(Default)]
pub struct Channels {
    cutting: Cutting,
    detection: Detection,
    /// `None` for a file, whose spans wait to be as long as they can.
    endpointing: Option<Endpointing>,
    channels: Vec<Channel>,
    /// Samples pushed so far, in each channel.
    pub length: usize,
    pub ended: bool,
    /// By channel, the position before which its samples count only as the source of an echo in the others.
    pub muted_until: Vec<usize>,
}

struct Channel {
    audio: Buffer,
    detector: VoiceDetector,
    endpointer: Option<Endpointer>,
    /// A span with samples has been cut since the last commit.
    has_voice: bool,
}

impl Channels {
    pub fn new(cutting: Cutting, detection: Detection, endpointing: Option<Endpointing>) -> Self {
        Self { cutting, detection, endpointing, ..Self::default() }
    }

    /// A channel may begin late.
    pub fn push(&mut self, samples: &[Vec<f32>]) {
        let offset = self.length;
        self.channels.extend((self.channels.len()..samples.len()).map(|channel| Channel {
            audio: Buffer { channel, offset, ..Buffer::default() },
            detector: VoiceDetector::new(self.detection.clone(), offset),
            endpointer: self.endpointing.map(|endpointing| Endpointer::new(endpointing, offset)),
            has_voice: false,
        }));
        for (Channel { audio, .. }, own) in self.channels.iter_mut().zip(samples) {
            let held = audio.samples.len();
            let muted = self.muted_until.get(audio.channel).map_or(0, |until| until.saturating_sub(offset));
            audio.samples.extend_from_slice(own);
            audio.samples[held..][..muted.min(own.len())].fill(0.0);
            for (_, other) in samples.iter().enumerate().filter(|(index, _)| *index != audio.channel) {
                audio.others.resize(ECHO_LEAD + audio.samples.len(), 0.0);
                let sums = &mut audio.others[ECHO_LEAD + held..];
                sums.iter_mut().zip(other).for_each(|(sum, sample)| *sum += sample);
            }
        }
        self.length += samples.first().map_or(0, Vec::len);
    }

    pub fn is_drained(&self) -> bool {
        self.ended && self.channels.iter().all(|channel| channel.audio.samples.is_empty())
    }

    /// Whether a channel has enough samples for a span that is as long as it can be.
    pub fn has_longest(&self) -> bool {
        self.channels
            .iter()
            .any(|channel| Limit::longest(&channel.audio, self.cutting.window, self.ended).is_some())
    }

    /// Spans come in the order in which the audio reveals them. `None` until more is pushed.
    pub fn next(&mut self) -> Option<Span> {
        let Self { cutting, ended, .. } = *self;
        let ready = self.channels.iter_mut().filter_map(|it| Some((it.limit(cutting.window, ended)?, it)));
        let (limit, channel) = ready.min_by_key(|(limit, channel)| (limit.known_at, channel.audio.offset))?;
        let mut span = channel.cut(cutting, limit);
        if ended {
            channel.audio.samples.shrink_to_fit();
            channel.audio.others.shrink_to_fit();
        }
        // A file's channels are merged by time. A live channel does not wait for the others.
        if self.endpointing.is_none() {
            span.settled = self.channels.iter().map(|channel| channel.audio.offset).min()?;
        }
        Some(span)
    }

    /// One for each channel of a stream, in order, and none for a file.
    pub fn endpointers(&mut self) -> impl Iterator<Item = &mut Endpointer> {
        self.channels.iter_mut().filter_map(|channel| channel.endpointer.as_mut())
    }

    /// Whether any channel has a voice that no pause or commit has ended.
    pub fn is_open(&self) -> bool {
        self.channels.iter().flat_map(|channel| &channel.endpointer).any(|it| it.open_since.is_some())
    }

    /// The uncut samples of the utterance that a channel is in the middle of.
    pub fn utterance(&self, channel: usize) -> Option<Range<usize>> {
        let Channel { audio, endpointer, .. } = self.channels.get(channel)?;
        let Range { start, end } = endpointer.as_ref()?.utterance()?;
        Some(start.max(audio.offset)..end).filter(|range| !range.is_empty())
    }

    /// A span of that utterance so far, whose samples stay to be cut.
    pub fn peek(&mut self, channel: usize, utterance: Range<usize>) -> Option<Span> {
        let Channel { audio, detector, .. } = &mut self.channels[channel];
        self.cutting.peek(audio, &detector.detect(audio, utterance.end, self.cutting.gap()), utterance.start)
    }
}

impl Channel {
    fn limit(&mut self, window: usize, ended: bool) -> Option<Limit> {
        let detect = |range| self.detector.mark(&self.audio, range, FRAMES_PER_SECOND);
        let endpoint = self.endpointer.as_mut().and_then(|it| it.limit(&self.audio, window, ended, detect));
        endpoint.or_else(|| Limit::longest(&self.audio, window, ended))
    }

    fn cut(&mut self, cutting: Cutting, limit: Limit) -> Span {
        let Self { audio, detector, .. } = self;
        let voice = match limit.closes && !self.has_voice {
            true => detector.detect_leniently(audio, limit.until, cutting.gap()),
            false => detector.detect(audio, limit.until, cutting.gap()),
        };
        let mut span = cutting.cut(audio, &voice);
        span.closes = limit.closes && span.settled == limit.until;
        self.has_voice = (self.has_voice || !span.samples.is_empty()) && !span.closes;
        detector.advance(&span);
        if !span.samples.is_empty() {
            audio.shared_until = span.offset + span.samples.len();
        }
        audio.samples.drain(..span.settled - span.offset);
        audio.others.drain(..audio.others.len().min(span.settled - span.offset));
        audio.offset = span.settled;
        span
    }
}
