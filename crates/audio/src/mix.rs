//! Channels to mono. A plain average would cancel speech that is in opposite phase, and bury a quiet
//! speaker under another channel's noise, so the weights are chosen anew for every few seconds.

use whisperq_protocol::SAMPLE_RATE;

use crate::level::{amplitude, correlation, quantile};
use crate::vad::{Activity, HOP, levels};

const SEGMENT: usize = 10 * SAMPLE_RATE;
/// The most samples held for each channel: those that wait for a segment, with the room that they have grown into.
pub const MAX_HELD: usize = SEGMENT * 9 / 4;
/// The allocator reuses blocks of this many samples. It maps larger ones anew, and their page faults cost more than mixing.
const PIECE: usize = SAMPLE_RATE;
/// A channel without a voice stays under this share of the voice's amplitude.
const BACKGROUND: f32 = 0.05;
const MAX_GAIN: f32 = 300.0;
/// A line's echo comes within this many frames.
const ECHO_FRAMES: usize = 30;

#[derive(Default)]
pub struct Mixer {
    pending: Vec<Vec<f32>>,
    weights: Vec<f32>,
}

impl Mixer {
    /// Gives the mix in pieces.
    pub fn push(&mut self, channels: Vec<Vec<f32>>, ended: bool) -> Vec<Vec<f32>> {
        if channels.len() <= 1 {
            return channels;
        }
        let held = self.pending.first().map_or(0, Vec::len);
        self.pending.resize_with(channels.len(), || vec![0.0; held]);
        self.pending.iter_mut().zip(channels).for_each(|(pending, samples)| pending.extend(samples));
        // The last segment is never a scrap too short to judge.
        let length = match self.pending[0].len() {
            length if ended => length,
            length if length >= SEGMENT * 5 / 4 => length - SEGMENT / 4,
            _ => return Vec::new(),
        };
        let segment: Vec<&[f32]> = self.pending.iter().map(|pending| &pending[..length]).collect();
        let weights = self.choose_weights(&segment);
        let mix = |start: usize| {
            let mut mono = vec![0.0; PIECE.min(length - start)];
            let ramp = if start == 0 { length.min(HOP) } else { 0 };
            let (ramp, rest) = mono.split_at_mut(ramp);
            for (index, (samples, weight)) in segment.iter().zip(&weights).enumerate() {
                let before = self.weights.get(index).unwrap_or(weight);
                for (at, (sum, sample)) in ramp.iter_mut().zip(*samples).enumerate() {
                    *sum += sample * (before + (weight - before) * (at as f32 / HOP as f32));
                }
                let samples = &samples[start + ramp.len()..];
                rest.iter_mut().zip(samples).for_each(|(sum, sample)| *sum += sample * weight);
            }
            mono
        };
        let pieces = (0..length).step_by(PIECE).map(mix).collect();
        self.pending.iter_mut().for_each(|pending| drop(pending.drain(..length)));
        self.weights = weights;
        pieces
    }

    fn choose_weights(&self, channels: &[&[f32]]) -> Vec<f32> {
        if channels[1..].iter().all(|other| is_copy(channels[0], other)) {
            return vec![1.0 / channels.len() as f32; channels.len()];
        }
        let activities: Vec<Activity> =
            channels.iter().map(|samples| Activity::of(samples, usize::MAX)).collect();
        let voices: Vec<Option<f32>> =
            activities.iter().zip(channels).map(|(activity, samples)| activity.loudness(samples)).collect();
        let speakers = voices.iter().flatten().count();
        if speakers == 0 && self.weights.len() == channels.len() {
            return self.weights.clone();
        }
        let strength =
            |index: &usize| (voices[*index].is_some(), voices[*index].unwrap_or(amplitude(channels[*index])));
        let lead =
            (0..channels.len()).reduce(|a, b| if strength(&b) > strength(&a) { b } else { a }).unwrap_or(0);
        let polarity = self.weights.get(lead).map_or(1.0, |weight| weight.signum());
        let weight = |index: usize| {
            let size = match (voices[lead], voices[index]) {
                (None, _) => 1.0 / channels.len() as f32,
                (Some(level), None) => (BACKGROUND * level / amplitude(channels[index]).max(1e-9)).min(1.0),
                (Some(_), Some(_)) if follows(&activities[index], &activities[lead]) => 1.0,
                (Some(level), Some(own)) => (level / own.max(1e-9)).min(MAX_GAIN),
            };
            let sign =
                if index != lead && cancels(channels[lead], channels[index], size) { -1.0 } else { 1.0 };
            size * sign * polarity / speakers.max(1) as f32
        };
        (0..channels.len()).map(weight).collect()
    }
}

/// Compares differences between samples, so that hum and rumble count for little.
fn is_copy(first: &[f32], second: &[f32]) -> bool {
    if first == second {
        return true;
    }
    let changes = first.windows(2).zip(second.windows(2)).map(|(a, b)| (a[1] - a[0], b[1] - b[0]));
    let (unlike, all) =
        changes.fold((0.0, 0.0), |(unlike, all), (a, b)| (unlike + (a - b) * (a - b), all + a * a));
    unlike <= 1e-4f32 * all
}

/// Whether the channels' sum has less of what rises and falls than their difference. Their correlation
/// would not tell, if they have a loud steady noise in common.
fn cancels(lead: &[f32], other: &[f32], weight: f32) -> bool {
    if amplitude(other) == 0.0 {
        return false;
    }
    let [added, subtracted] = [weight, -weight].map(|weight| {
        let mixed: Vec<f32> = lead.iter().zip(other).map(|(a, b)| a + weight * b).collect();
        let levels = levels(&mixed);
        let [high, low] = [0.98, 0.1].map(|share| quantile(levels.clone(), share).unwrap_or(0.0));
        high - 3.0 * low
    });
    subtracted > 1.5 * added.max(0.0)
}

/// Whether a channel only repeats the lead, as an echo or a distant microphone does. Raising it
/// would blur the words.
fn follows(channel: &Activity, lead: &Activity) -> bool {
    (0..ECHO_FRAMES.min(channel.levels.len() / 4 + 1))
        .any(|delay| correlation(&channel.levels[delay..], &lead.levels) > 0.7)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(length: usize, level: f32) -> Vec<f32> {
        let mut random = fastrand::Rng::with_seed(length as u64);
        (0..length).map(|_| level * (random.f32() - random.f32())).collect()
    }

    fn scaled(samples: &[f32], gain: f32) -> Vec<f32> {
        samples.iter().map(|sample| sample * gain).collect()
    }

    fn sum(first: &[f32], second: &[f32]) -> Vec<f32> {
        first.iter().zip(second).map(|(a, b)| a + b).collect()
    }

    /// The share of the mix's power that is `wanted`.
    fn share(channels: &[Vec<f32>], wanted: &[f32]) -> f32 {
        let mono = Mixer::default().push(channels.to_vec(), true).concat();
        let product = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        product(&mono, wanted).powi(2) / product(&mono, &mono) / product(wanted, wanted)
    }

    #[test]
    fn mixing_neither_cancels_nor_buries_a_voice() {
        let voice = crate::samples(&include_bytes!("../../../tests/fixtures/kitchen.opus")[..]).unwrap();
        let quiet = scaled(&voice, 0.02);
        let hiss = noise(voice.len(), 0.3);
        let hum: Vec<f32> = (0..voice.len()).map(|at| 0.5 * (at as f32 * 0.0196).sin()).collect();
        let other: Vec<f32> = voice.iter().rev().copied().collect();
        let late = [&[0.0; 3000], &quiet[..quiet.len() - 3000]].concat();
        for (name, channels, least) in [
            ("opposite phase", vec![voice.clone(), scaled(&voice, -1.0)], 0.99),
            ("opposite phase under hum", vec![sum(&hum, &quiet), sum(&hum, &scaled(&quiet, -1.0))], 0.9),
            ("a channel of noise", vec![hiss.clone(), quiet.clone()], 0.9),
            (
                "surround with rumble",
                vec![scaled(&hiss, 0.1), scaled(&hiss, 0.0), quiet.clone(), hum.clone()],
                0.8,
            ),
            ("a far louder speaker", vec![other, quiet.clone()], 0.3),
            ("an echo", vec![voice.clone(), late], 0.99),
        ] {
            assert!(share(&channels, &voice) > least, "{name}: {}", share(&channels, &voice));
        }
    }
}
