//! The stage from samples to voice activity. Positions count samples from the start of the audio.

use std::ops::Range;
use std::sync::Arc;

use whisperq_audio::echo::EchoPath;
use whisperq_audio::silero::{self, Silero};
use whisperq_audio::vad::{Activity, HOP, around, levels, stretches};

use crate::data::{Buffer, ECHO_LEAD, Evidence, MIN_WORD_FRAMES, Span, VoiceActivity};

/// Speech begins at the first probability, and goes on until it falls below the second.
const ONSET: f32 = 0.5;
const OFFSET: f32 = 0.35;
/// Whispers, and some voices on the telephone, reach only this probability.
const FAINT: f32 = 0.1;
/// Faint sound within this many frames of speech belongs to that speech.
const NEAR: usize = 28;
/// A faint voice must rise above its surroundings in this many frames, 0.16 s, as the shortest word does.
const MIN_FAINT_FRAMES: usize = 10;

#[derive(Clone, Default)]
pub enum Detection {
    /// Everything is taken for a voice.
    #[default]
    Off,
    /// By the signal's rise and fall, which lets music and much noise through.
    Signal,
    Silero(Arc<Silero>),
}

/// Follows one channel. Silero runs once over each sample.
#[derive(Default)]
pub struct VoiceDetector {
    detection: Detection,
    silero: Option<silero::Detector>,
    /// Silero's probabilities, for its frames from the position `first` to `fed`.
    probabilities: Vec<f32>,
    first: usize,
    fed: usize,
    /// Where the speech in the spans so far ends. A short word soon after counts as speech too.
    speech_until: Option<usize>,
    /// The latest echo path that was found.
    echo: Option<EchoPath>,
}

impl VoiceDetector {
    pub fn new(detection: Detection, offset: usize) -> Self {
        Self { detection, first: offset, fed: offset, ..Self::default() }
    }

    /// The channel's own voice from the start of the buffer to `until`. Stretches that are `gap` frames apart are
    /// judged separately.
    pub fn detect(&mut self, audio: &Buffer, until: usize, gap: usize) -> VoiceActivity {
        let mut voice = self.mark(audio, audio.offset..until, gap);
        let samples = audio.get(&voice.range);
        let Activity { levels: own, voiced } = &mut voice.frames;
        let has_voice = voiced.contains(&true);
        if own.is_empty() {
            // Nothing reads the levels of audio without a voice.
            *own = if has_voice { levels(samples) } else { vec![0.0; voiced.len()] };
        }
        if has_voice && !audio.others.is_empty() && !matches!(self.detection, Detection::Off) {
            let others = levels(&audio.others[..ECHO_LEAD + samples.len()]);
            self.echo = EchoPath::find(own, &others).or(self.echo);
            voice.echo = self.echo.map(|path| path.frames(own, &others)).unwrap_or_default();
            for (voiced, echo) in voiced.iter_mut().zip(&mut voice.echo) {
                *echo &= *voiced;
                *voiced &= !*echo;
            }
        }
        let onset = self.probabilities.iter().position(|probability| *probability >= ONSET);
        let frames = if self.silero.is_some() { voiced.len() } else { 0 };
        let voiceless =
            (0..frames).map(|frame| self.probability(audio.offset + frame * HOP) < FAINT).collect();
        VoiceActivity {
            first_onset: onset.map(|frame| self.first + frame * silero::FRAME),
            voiceless,
            ..voice
        }
    }

    /// Like `detect`, where the caller expects words: if Silero finds none, any likely sound counts as a faint voice.
    pub fn detect_leniently(&mut self, audio: &Buffer, until: usize, gap: usize) -> VoiceActivity {
        let mut voice = self.detect(audio, until, gap);
        if self.silero.is_some() && !voice.frames.voiced.contains(&true) && !voice.echo.contains(&true) {
            voice.frames = Activity::of(audio.get(&voice.range), gap);
        }
        voice
    }

    /// Call this with each span that is cut. The probabilities before the next span are dropped.
    pub fn advance(&mut self, span: &Span) {
        if span.evidence == Evidence::Speech {
            let last = span.voiced.iter().rposition(|voiced| *voiced);
            self.speech_until = last.map(|last| span.offset + last * HOP);
        }
        let frames = ((span.settled - self.first) / silero::FRAME).min(self.probabilities.len());
        self.probabilities.drain(..frames);
        self.first += frames * silero::FRAME;
    }

    /// A cheaper `detect`, for endpointing: it looks for no echo or onset, and may leave the levels empty.
    pub fn mark(&mut self, audio: &Buffer, range: Range<usize>, gap: usize) -> VoiceActivity {
        let samples = audio.get(&range);
        let count = samples.len().div_ceil(HOP);
        let (frames, evidence) = match &self.detection {
            Detection::Off => (Activity::assumed(samples), vec![Evidence::Assumed; count]),
            Detection::Signal => (Activity::of(samples, gap), vec![Evidence::Signal; count]),
            Detection::Silero(model) => {
                let silero = self.silero.get_or_insert_with(|| silero::Detector::new(model.clone()));
                let new = self.fed..self.fed.max(range.end);
                self.probabilities.extend(silero.push(audio.get(&new)));
                self.fed = new.end;
                self.mark_by_probability(samples, range.start, gap)
            }
        };
        VoiceActivity { range, frames, evidence, echo: Vec::new(), voiceless: Vec::new(), first_onset: None }
    }

    fn probability(&self, position: usize) -> f32 {
        let index = (position - self.first) / silero::FRAME;
        self.probabilities.get(index).or(self.probabilities.last()).copied().unwrap_or(0.0)
    }

    fn mark_by_probability(&self, samples: &[f32], offset: usize, gap: usize) -> (Activity, Vec<Evidence>) {
        let frames = samples.len().div_ceil(HOP);
        let probability = |frame: usize| self.probability(offset + frame * HOP);
        let follow = |speaks: &mut bool, frame| {
            *speaks = probability(frame) >= if *speaks { OFFSET } else { ONSET };
            Some(*speaks)
        };
        let mut voiced: Vec<bool> = (0..frames).scan(false, follow).collect();
        let mut evidence = vec![Evidence::Faint; frames];
        let mut is_apart = vec![true; frames];
        for stretch in stretches(&voiced, gap) {
            let goes_on = self.speech_until.is_some_and(|end| offset + stretch.start * HOP < end + gap * HOP);
            let runs = stretches(&voiced[stretch.clone()], 1);
            if goes_on || runs.iter().any(|run| run.len() >= MIN_WORD_FRAMES) {
                let near = around(stretch.start, NEAR, frames).start..around(stretch.end, NEAR, frames).end;
                is_apart[near].fill(false);
                evidence[stretch].fill(Evidence::Speech);
            } else {
                voiced[stretch].fill(false);
            }
        }
        let is_faint = |frame: usize| is_apart[frame] && probability(frame) >= FAINT;
        if !(0..frames).any(is_faint) {
            return (Activity { levels: Vec::new(), voiced }, evidence);
        }
        // The signal detector is better at faint voices, and the quality rules drop the text for noise.
        let Activity { levels, voiced: rising } = Activity::of(samples, gap);
        let rising: Vec<bool> =
            rising.iter().zip(&is_apart).map(|(rising, apart)| *rising && *apart).collect();
        for stretch in stretches(&rising, gap) {
            let count = rising[stretch.clone()].iter().filter(|rising| **rising).count();
            if count >= MIN_FAINT_FRAMES && stretch.clone().any(is_faint) {
                voiced[stretch.clone()].copy_from_slice(&rising[stretch]);
            }
        }
        (Activity { levels, voiced }, evidence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::FRAMES_PER_SECOND;

    #[test]
    fn a_brief_voice_is_speech_only_soon_after_other_speech() {
        // A probability stands for two frames. In turn: a word that fades, a pause, and a blip.
        let runs = [(0.6, 3), (0.4, 7), (0.0, 50), (0.6, 2), (0.4, 1), (0.0, 7)];
        let probabilities: Vec<f32> =
            runs.into_iter().flat_map(|(value, count)| vec![value; count]).collect();
        let silence = vec![0.0; probabilities.len() * silero::FRAME];
        let detector = VoiceDetector { probabilities, ..VoiceDetector::default() };
        let (apart, evidence) = detector.mark_by_probability(&silence, 0, 60);
        assert_eq!(stretches(&apart.voiced, 1), vec![0..20; 1]);
        assert_eq!([evidence[0], evidence[120]], [Evidence::Speech, Evidence::Faint]);
        let (near, evidence) = detector.mark_by_probability(&silence, 0, 120);
        assert_eq!(stretches(&near.voiced, 1), [0..20, 120..126]);
        assert_eq!(evidence[120], Evidence::Speech);
    }

    #[test]
    fn silence_is_a_voice_only_without_detection() {
        let audio = Buffer { offset: 700, samples: vec![0.0; 50 * HOP], ..Buffer::default() };
        for (detection, evidence) in
            [(Detection::Off, Evidence::Assumed), (Detection::Signal, Evidence::Signal)]
        {
            let voice = VoiceDetector::new(detection, 700).detect(&audio, 700 + 40 * HOP, FRAMES_PER_SECOND);
            assert_eq!(voice.frames.voiced, [evidence == Evidence::Assumed; 40]);
            assert_eq!(voice.evidence, [evidence; 40]);
        }
    }
}
