//! From the segmentation of overlapping windows to short pieces of one voice each.

use std::ops::Range;

use whisperq_model::{LocalVoice, Piece};
use whisperq_protocol::{SAMPLE_RATE, seconds};

/// The model's frames are this many samples apart, and the first begins at `FIRST_SAMPLE`.
const FRAME: usize = 270;
const FIRST_SAMPLE: usize = 360;
const WINDOW: usize = 10 * SAMPLE_RATE;
/// The most frames from one window to the next, 7.5 s. Windows 2.5 s apart gave the same diarization error.
const HOP: usize = 444;
/// Shorter audio is padded to a multiple of this, so that a GPU can batch it.
const LENGTH_STEP: usize = WINDOW / 4;
const VOICES: usize = 3;
/// The voices in each of the model's classes.
const CLASSES: [&[usize]; 7] = [&[], &[0], &[1], &[2], &[0, 1], &[0, 2], &[1, 2]];
const ORDERS: [[usize; VOICES]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
/// Weights for no voice, one and two. Unweighted, the model misses a fifteenth of the speech on the calls.
const COUNT_WEIGHTS: [f32; 3] = [0.3, 1.0, 2.0];
/// The most frames in a piece. CAM++ is written here for two seconds at most.
const LONGEST: usize = 118;
/// A run of fewer frames, 0.85 s, gives a poor print. It joins a neighbour of its voice that is less than `NEAR` away.
const SHORT: usize = 50;
const NEAR: usize = 18;
/// A run of fewer frames is no speech.
const SHORTEST: usize = 4;

/// The samples of each window. Those of the last may pass the end.
pub fn windows(samples: usize) -> Vec<Range<usize>> {
    let length = samples.max(1).next_multiple_of(LENGTH_STEP).min(WINDOW);
    let last = samples.saturating_sub(length).div_ceil(FRAME);
    let hops = last.div_ceil(HOP);
    (0..=hops).map(|hop| hop * last / hops.max(1) * FRAME).map(|start| start..start + length).collect()
}

/// The windows' findings, joined. A track is a voice for as long as each window hears it where the last one did.
pub struct Tracks {
    /// By frame and track.
    active: Vec<[bool; VOICES]>,
    /// Each window's first frame, and its probabilities by frame and track.
    windows: Vec<(usize, Vec<[f32; VOICES]>)>,
}

impl Tracks {
    /// `logits` has those of each of `windows(samples)`.
    pub fn new(samples: usize, logits: &[Vec<f32>]) -> Self {
        let frames = samples.saturating_sub(FIRST_SAMPLE) / FRAME;
        let mut activity = vec![[0.0; VOICES]; frames];
        let mut counts = vec![[0.0; 3]; frames];
        let mut heard = Vec::new();
        for (window, logits) in windows(samples).iter().zip(logits) {
            let first = window.start / FRAME;
            let classes: Vec<[f32; 7]> = logits.as_chunks().0.iter().map(softmax).collect();
            let voices: Vec<[f32; VOICES]> = classes.iter().map(by_voice).collect();
            let agreement = |order: &[usize; VOICES]| -> f32 {
                let frames = activity[first..].iter().zip(&voices);
                frames
                    .flat_map(|(known, own)| (0..VOICES).map(|track| known[track] * own[order[track]]))
                    .sum()
            };
            let order =
                ORDERS.iter().max_by(|a, b| agreement(a).total_cmp(&agreement(b))).unwrap_or(&ORDERS[0]);
            let voices: Vec<[f32; VOICES]> = voices.iter().map(|own| order.map(|voice| own[voice])).collect();
            for (at, frame) in (first..frames).take(voices.len()).enumerate() {
                // A window is surest of its middle.
                let weight = (at + 1).min(voices.len() - at) as f32;
                (0..VOICES).for_each(|track| activity[frame][track] += weight * voices[at][track]);
                for (class, probability) in CLASSES.iter().zip(classes[at]) {
                    counts[frame][class.len()] += weight * probability * COUNT_WEIGHTS[class.len()];
                }
            }
            heard.push((first, voices));
        }
        let likeliest = |(activity, counts): (&[f32; VOICES], &[f32; 3])| {
            let rank = |track: usize| {
                (0..VOICES).filter(|other| (activity[*other], track) > (activity[track], *other)).count()
            };
            std::array::from_fn(|track| rank(track) < highest(counts))
        };
        Self { active: activity.iter().zip(&counts).map(likeliest).collect(), windows: heard }
    }

    /// Pieces without prints, by their starts. Each comes with the samples in which its voice is alone.
    pub fn pieces(&self) -> Vec<(Piece, Vec<Range<usize>>)> {
        let mut pieces = Vec::new();
        for track in 0..VOICES {
            for run in self.runs(track).into_iter().filter(|run| run.len() >= SHORTEST) {
                let parts = run.len().div_ceil(LONGEST);
                let edge = |part: usize| run.start + part * run.len() / parts;
                pieces.extend((0..parts).map(|part| self.piece(track, edge(part)..edge(part + 1))));
            }
        }
        pieces.sort_by(|a, b| a.0.time.start.total_cmp(&b.0.time.start));
        pieces
    }

    fn runs(&self, track: usize) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for run in runs_of(0..self.active.len(), |frame| self.active[frame][track]) {
            let joins = |last: &&mut Range<usize>| {
                let gap = &self.active[last.end..run.start];
                gap.len() < NEAR && last.len().min(run.len()) < SHORT && !gap.as_flattened().contains(&true)
            };
            match runs.last_mut().filter(joins) {
                Some(last) => last.end = run.end,
                None => runs.push(run),
            }
        }
        runs
    }

    fn piece(&self, track: usize, frames: Range<usize>) -> (Piece, Vec<Range<usize>>) {
        let alone = runs_of(frames.clone(), |frame| {
            (0..VOICES).all(|other| self.active[frame][other] == (other == track))
        });
        let local_voice = |(first, voices): &(usize, Vec<[f32; VOICES]>)| {
            let own = |frame: usize| voices.get(frame.checked_sub(*first)?);
            let covered: Vec<_> = frames.clone().filter_map(own).collect();
            let sums: [f32; VOICES] =
                std::array::from_fn(|voice| covered.iter().map(|frame| frame[voice]).sum());
            // Where two speak, the window's louder voice may be the other one.
            let is_mostly_alone = 2 * alone.iter().map(Range::len).sum::<usize>() > frames.len();
            let voice = if is_mostly_alone { highest(&sums) } else { track };
            let is_heard = 2 * covered.len() >= frames.len() && 2.0 * sums[voice] > covered.len() as f32;
            is_heard.then_some(LocalVoice { window: first * FRAME, voice })
        };
        let sample = |frame: usize| FIRST_SAMPLE + frame * FRAME;
        let piece = Piece {
            time: seconds(sample(frames.start))..seconds(sample(frames.end)),
            heard_as: self.windows.iter().filter_map(local_voice).collect(),
            ..Piece::default()
        };
        (piece, alone.iter().map(|run| sample(run.start)..sample(run.end)).collect())
    }
}

fn runs_of(frames: Range<usize>, holds: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let frames: Vec<usize> = frames.filter(|frame| holds(*frame)).collect();
    frames.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect()
}

pub fn softmax(logits: &[f32; 7]) -> [f32; 7] {
    let top = logits[highest(logits)];
    let odds = logits.map(|logit| (logit - top).exp());
    let sum: f32 = odds.iter().sum();
    odds.map(|own| own / sum)
}

fn by_voice(classes: &[f32; 7]) -> [f32; VOICES] {
    std::array::from_fn(|voice| {
        CLASSES.iter().zip(classes).filter(|(class, _)| class.contains(&voice)).map(|(_, share)| share).sum()
    })
}

/// The index of the first of the highest values.
fn highest(values: &[f32]) -> usize {
    (0..values.len()).rev().max_by(|a, b| values[*a].total_cmp(&values[*b])).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_cover_any_length_within_a_hop_of_one_another() {
        for samples in (0..500_000).step_by(7919) {
            let windows = windows(samples);
            assert!(windows[0].start == 0 && windows[windows.len() - 1].end >= samples);
            assert!(windows.windows(2).all(|pair| pair[1].start - pair[0].start <= HOP * FRAME));
        }
    }

    #[test]
    fn voices_are_followed_however_each_window_numbers_them() {
        // One voice speaks until frame 500, and another from 450 to 800.
        let speaking = |frame: usize| [frame < 500, (450..800).contains(&frame)];
        let samples = 17 * SAMPLE_RATE;
        let logits = |(window, numbers): (Range<usize>, [usize; 2])| -> Vec<f32> {
            let frame = |frame: usize| {
                let voices: Vec<usize> =
                    (0..2).filter(|it| speaking(frame)[*it]).map(|it| numbers[it]).collect();
                CLASSES.map(|class| {
                    if class.len() == voices.len() && voices.iter().all(|it| class.contains(it)) {
                        9.0
                    } else {
                        0.0
                    }
                })
            };
            (window.start / FRAME..).take(589).flat_map(frame).collect()
        };
        let logits: Vec<_> = windows(samples).into_iter().zip([[0, 1], [2, 0]]).map(logits).collect();
        let pieces = Tracks::new(samples, &logits).pieces();
        let frames = |samples: usize| samples / FRAME;
        let alone: Vec<usize> =
            pieces.iter().map(|(_, alone)| frames(alone.iter().map(Range::len).sum())).collect();
        assert_eq!(alone, [100, 100, 100, 100, 50, 66, 117, 117]);
        assert!(pieces[4].0.time.end > pieces[5].0.time.start + 0.8);
        assert_eq!([4, 5].map(|index| pieces[index].0.heard_as.len()), [2, 2]);
        assert!(pieces[4].0.heard_as.iter().all(|voice| !pieces[5].0.heard_as.contains(voice)));
    }
}
