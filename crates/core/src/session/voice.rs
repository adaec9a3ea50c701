//! Where one channel has a voice.

use std::ops::Range;
use std::sync::Arc;

use whisperq_audio::silero::{self, Silero};
use whisperq_audio::vad::{Activity, HOP, around, levels, stretches};

/// Speech begins at the first probability, and goes on until it falls below the second.
const ONSET: f32 = 0.5;
const OFFSET: f32 = 0.35;
/// The shortest word keeps it up for this many frames, 0.19 s.
pub const WORD: usize = 12;
/// Whispers, and some voices on the telephone, reach only this probability.
const FAINT: f32 = 0.1;
/// Faint sound within this many frames of speech belongs to it.
const NEAR: usize = 28;
/// Such a voice must rise above its surroundings in this many frames, 0.16 s, as the shortest word does.
const LEAST_FAINT: usize = 10;

#[derive(Clone)]
pub enum Detection {
    /// Everything is taken for a voice.
    Off,
    /// By the signal's rise and fall, which lets music and much noise through.
    Signal,
    Silero(Arc<Silero>),
}

/// How well it is known that a span holds speech.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Evidence {
    /// The caller wants everything.
    Assumed,
    /// The signal detector found something.
    #[default]
    Signal,
    /// The trained detector doubts it.
    Faint,
    /// The trained detector finds a voice, but one too short for most words.
    Blip,
    Speech,
}

impl Evidence {
    /// Whether the trained detector has heard it, and is not convinced.
    pub fn is_weak(self) -> bool {
        matches!(self, Self::Faint | Self::Blip)
    }
}

/// Positions are in samples from the start of the audio.
pub struct Voice {
    detection: Detection,
    detector: Option<silero::Detector>,
    /// The detector's, for the frames from `first` on.
    probabilities: Vec<f32>,
    first: usize,
    fed: usize,
    /// Where the speech in the spans so far ends. A short word after it belongs to it.
    pub speech_until: Option<usize>,
}

impl Voice {
    pub fn new(detection: Detection, offset: usize) -> Self {
        let detector = if let Detection::Silero(model) = &detection {
            Some(silero::Detector::new(model.clone()))
        } else {
            None
        };
        Self {
            detection,
            detector,
            probabilities: Vec::new(),
            first: offset,
            fed: offset,
            speech_until: None,
        }
    }

    /// Gives the detector those of the samples from `offset` on that it has not had. It must have had all before.
    pub fn feed(&mut self, samples: &[f32], offset: usize) {
        if let Some((detector, new)) = self.detector.as_mut().zip(samples.get(self.fed - offset..)) {
            self.probabilities.extend(detector.push(new));
        }
        self.fed = self.fed.max(offset + samples.len());
    }

    pub fn forget_before(&mut self, offset: usize) {
        let frames = ((offset - self.first) / silero::FRAME).min(self.probabilities.len());
        self.probabilities.drain(..frames);
        self.first += frames * silero::FRAME;
    }

    /// Of samples that have been fed. Stretches that are `gap` frames apart are judged separately. Also
    /// gives the evidence for each frame.
    pub fn activity(&self, samples: &[f32], offset: usize, gap: usize) -> (Activity, Vec<Evidence>) {
        let (mut activity, evidence) = self.voiced(samples, offset, gap);
        // Nothing reads the levels of audio without a voice.
        if activity.levels.is_empty() {
            activity.levels =
                if activity.voiced.contains(&true) { levels(samples) } else { vec![0.0; evidence.len()] };
        }
        (activity, evidence)
    }

    /// For samples in which `activity` finds no voice: what the signal detector finds, if that is more lenient.
    pub fn likely_sound(&self, samples: &[f32], gap: usize) -> Option<Activity> {
        matches!(self.detection, Detection::Silero(_)).then(|| Activity::of(samples, gap))
    }

    /// The evidence for a range whose first voiced frame has `evidence`.
    pub fn weigh(&self, evidence: Evidence, range: Range<usize>) -> Evidence {
        let frames =
            (range.start - self.first) / silero::FRAME..(range.end - self.first).div_ceil(silero::FRAME);
        let mut probabilities = self.probabilities.iter().take(frames.end).skip(frames.start);
        if evidence == Evidence::Faint && probabilities.any(|it| *it >= ONSET) {
            Evidence::Blip
        } else {
            evidence
        }
    }

    /// Like `activity`, but without levels unless they were needed anyway.
    pub fn voiced(&self, samples: &[f32], offset: usize, gap: usize) -> (Activity, Vec<Evidence>) {
        let frames = samples.len().div_ceil(HOP);
        match self.detection {
            Detection::Off => return (Activity::assumed(samples), vec![Evidence::Assumed; frames]),
            Detection::Signal => return (Activity::of(samples, gap), vec![Evidence::Signal; frames]),
            Detection::Silero(_) => {}
        }
        let probability = |frame: usize| {
            let index = (offset + frame * HOP - self.first) / silero::FRAME;
            self.probabilities.get(index).or(self.probabilities.last()).copied().unwrap_or(0.0)
        };
        let follow = |speaks: &mut bool, frame| {
            *speaks = probability(frame) >= if *speaks { OFFSET } else { ONSET };
            Some(*speaks)
        };
        let mut voiced: Vec<bool> = (0..frames).scan(false, follow).collect();
        let (mut evidence, mut is_apart) = (vec![Evidence::Faint; frames], vec![true; frames]);
        for stretch in stretches(&voiced, gap) {
            let goes_on = self.speech_until.is_some_and(|end| offset + stretch.start * HOP < end + gap * HOP);
            if goes_on || stretches(&voiced[stretch.clone()], 1).iter().any(|run| run.len() >= WORD) {
                is_apart[around(stretch.start, NEAR, frames).start..around(stretch.end, NEAR, frames).end]
                    .fill(false);
                evidence[stretch].fill(Evidence::Speech);
            } else {
                voiced[stretch].fill(false);
            }
        }
        let is_faint = |frame: usize| is_apart[frame] && probability(frame) >= FAINT;
        if !(0..frames).any(is_faint) {
            return (Activity { levels: Vec::new(), voiced }, evidence);
        }
        // The signal detector is the better at such voices, and the model has the last word.
        let Activity { levels, voiced: rising } = Activity::of(samples, gap);
        let rising: Vec<bool> =
            rising.iter().zip(&is_apart).map(|(rising, apart)| *rising && *apart).collect();
        for stretch in stretches(&rising, gap) {
            if stretch.clone().any(is_faint)
                && rising[stretch.clone()].iter().filter(|rising| **rising).count() >= LEAST_FAINT
            {
                voiced[stretch.clone()].copy_from_slice(&rising[stretch]);
            }
        }
        (Activity { levels, voiced }, evidence)
    }
}
