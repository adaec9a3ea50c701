//! Finds the pauses in speech, and where to cut speech that is longer than a window.

use std::ops::Range;

use whisperq_audio::level::quantile;
use whisperq_audio::vad::{Activity, HOP, stretches};
use whisperq_protocol::SAMPLE_RATE;

use crate::data::{Evidence, VoiceActivity};

const OVERLAP: usize = 4 * SAMPLE_RATE;
/// A pause has this many frames, 160 ms, which no gap inside a word has.
const PAUSE: usize = 10;
/// A pause's power is under this share of the speech's.
const QUIET: f32 = 0.01;
/// Sound with more than this share of the speech's power, -15 dB, is no silence. Breaths have less.
const SILENT: f32 = 0.03;

/// The frame at which to cut, in the last two fifths of a window of so many frames. That is the middle of the longest
/// pause that the trained detector found, or else of the quietest stretch, the longer the better. The frame is the
/// `Err` if it is in no pause.
pub fn best(voice: &VoiceActivity, frames: usize) -> Result<usize, usize> {
    let first = frames * 3 / 5;
    let unvoiced: Vec<bool> = (0..frames).map(|at| at >= first && !voice.frames.voiced[at]).collect();
    let longest = stretches(&unvoiced, 1).into_iter().max_by_key(Range::len).unwrap_or_default();
    if longest.len() >= PAUSE && voice.evidence.contains(&Evidence::Speech) {
        return Ok(longest.start + longest.len() / 2);
    }
    let levels = &voice.frames.levels[..frames];
    let loud = quantile(levels.to_vec(), 0.8).unwrap_or(0.0);
    let mut middle = frames;
    for length in [3 * PAUSE, 2 * PAUSE, PAUSE] {
        if let Some((frame, power)) = quietest(levels, first, length) {
            middle = frame;
            // A final "s" is as quiet in these bands as a short pause, and a word that is cut there is written twice.
            if length > PAUSE && power <= QUIET * loud * length as f32 {
                return Ok(middle);
            }
        }
    }
    Err(middle)
}

/// How many samples the next window repeats. That window begins at a quiet moment, because Parakeet may write
/// nothing for a window that begins inside a word.
pub fn overlap(levels: &[f32], window: usize) -> usize {
    let usual = OVERLAP.min(window / 3);
    let start = quietest(&levels[..(window - usual / 2) / HOP], (window - usual * 5 / 4) / HOP, PAUSE);
    start.map_or(usual, |(frame, _)| window - frame * HOP)
}

/// The middle and the power of the quietest stretch of `length` frames, from the frame `first` on.
fn quietest(levels: &[f32], first: usize, length: usize) -> Option<(usize, f32)> {
    let stretches = levels.windows(length).map(|stretch| stretch.iter().sum::<f32>()).enumerate();
    let (start, power) = stretches.skip(first).rev().min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some((start + length / 2, power))
}

/// The power of the speech among these frames, which `all` and `silences` take as `loud`.
pub fn speech_level(levels: &[f32]) -> f32 {
    quantile(levels.to_vec(), 0.9).unwrap_or(0.0)
}

pub fn all(
    levels: &[f32],
    loud: f32,
    voiced: &[bool],
    evidence: Evidence,
) -> impl Iterator<Item = Range<usize>> {
    // Only the trained detector can tell loud music from a voice.
    let unvoiced = if evidence == Evidence::Speech { f32::MAX } else { 10.0 * QUIET * loud };
    let is_quiet =
        |(level, voiced): (&f32, &bool)| *level < if *voiced { loud * QUIET / 30.0 } else { unvoiced };
    let quiet: Vec<bool> = levels.iter().zip(voiced).map(is_quiet).collect();
    stretches(&quiet, 1).into_iter().filter(|pause| pause.len() >= PAUSE)
}

/// The samples of the first `frames` frames that are quiet and have no voice. The trained detector can miss a word
/// that is loud or part of a quiet turn, so those stay whatever it says.
pub fn silences(
    voice: &VoiceActivity,
    frames: usize,
    loud: f32,
    quiet_turns: &[Range<usize>],
) -> Vec<Range<usize>> {
    let Activity { levels, voiced } = &voice.frames;
    let is_silent = |at: usize| {
        let is_quiet = !voiced[at] && voice.voiceless.get(at) == Some(&true) && levels[at] < SILENT * loud;
        (is_quiet || voice.echo.get(at) == Some(&true))
            && !quiet_turns.iter().any(|turn| turn.contains(&(at * HOP)))
    };
    let silent: Vec<bool> = (0..frames).map(is_silent).collect();
    let runs = stretches(&silent, 1).into_iter().filter(|run| run.len() >= PAUSE);
    runs.map(|run| run.start * HOP..run.end * HOP).collect()
}
