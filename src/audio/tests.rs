use super::*;
use crate::protocol::SAMPLE_RATE;
use crate::protocol::request::{Pcm, PcmEncoding};
use crate::settings::Settings;

const CUTTING: Cutting = Cutting { window_s: 30.0, split: false, detect_voice: true, overlap: true };

fn speech() -> Vec<f32> {
    samples(&include_bytes!("../../tests/fixtures/kitchen.opus")[..], &Settings::with(&[]).limits).unwrap()
}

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

fn pieces(channels: &[Vec<f32>], cutting: Cutting) -> Vec<Piece> {
    let frames = (0..channels[0].len())
        .flat_map(|at| channels.iter().flat_map(move |channel| channel[at].to_le_bytes()));
    let pcm = Pcm {
        bytes: frames.collect(),
        encoding: PcmEncoding::F32Le,
        rate: SAMPLE_RATE,
        channels: channels.len(),
    };
    let mut recording =
        Recording::open(&Sound::Raw(pcm), cutting, &Settings::with(&[]).limits, None).ok().unwrap();
    std::iter::from_fn(|| (!recording.is_spent()).then(|| recording.next().unwrap())).collect()
}

/// The share of the mix's power that is `wanted`.
fn share(channels: &[Vec<f32>], wanted: &[f32]) -> f32 {
    let mono = Mixer::default().push(channels.to_vec(), true);
    let product = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    product(&mono, wanted).powi(2) / product(&mono, &mono) / product(wanted, wanted)
}

#[test]
fn mixing_neither_cancels_nor_buries_a_voice() {
    let voice = speech();
    let (quiet, hiss) = (scaled(&voice, 0.02), noise(voice.len(), 0.3));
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

#[test]
fn steady_sounds_tones_and_clicks_reach_no_engine() {
    let tones = |pitches: &'static [f32], on: f32, period: f32| -> Vec<f32> {
        let wave =
            |time: f32| pitches.iter().map(|hz| 0.2 * (time * hz * std::f32::consts::TAU).sin()).sum::<f32>();
        let times = (0..12 * SAMPLE_RATE).map(|at| at as f32 / SAMPLE_RATE as f32 % period);
        sum(
            &times.map(|time| if time < on { wave(time) } else { 0.0 }).collect::<Vec<_>>(),
            &noise(12 * SAMPLE_RATE, 0.003),
        )
    };
    let clicks = noise(160_000, 0.5)
        .iter()
        .enumerate()
        .map(|(at, sample)| sample * (-((at % 5000) as f32) / 60.0).exp())
        .collect();
    for (name, sound) in [
        ("hiss", noise(200_000, 0.2)),
        ("an offset", vec![0.3; 50_000]),
        ("ringing", tones(&[440.0, 480.0], 2.0, 6.0)),
        ("engaged", tones(&[425.0], 0.5, 1.0)),
        ("keys", tones(&[770.0, 1336.0], 0.1, 0.25)),
        ("clicks", clicks),
    ] {
        assert!(pieces(&[sound], CUTTING).iter().all(|piece| piece.samples.is_empty()), "{name}");
    }
}

#[test]
fn a_split_channel_keeps_a_quiet_speaker_and_not_a_leak() {
    let voice = speech();
    let other: Vec<f32> = voice.iter().rev().copied().collect();
    let heard = |faint: &[f32]| {
        let pieces = pieces(&[voice.clone(), scaled(faint, 0.02)], Cutting { split: true, ..CUTTING });
        pieces.iter().filter(|piece| piece.channel == 1).map(|piece| piece.samples.len()).sum::<usize>()
    };
    assert_eq!((heard(&voice), heard(&other)), (0, voice.len()));
}

#[test]
fn quiet_and_oversized_samples_come_out_at_an_ordinary_level() {
    for gain in [1e-3, 1.0, 32_768.0] {
        let peak = voice::swing(&pieces(&[scaled(&speech(), gain)], CUTTING)[0].samples);
        assert!((0.1..=1.0).contains(&peak), "{gain}: {peak}");
    }
}

#[test]
fn windows_hold_all_speech_in_order_and_little_silence() {
    let voice = speech();
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let cutting = Cutting {
            window_s: [1.0, 7.3, 30.0][seed as usize % 3],
            split: seed % 2 == 0,
            overlap: random.bool(),
            ..CUTTING
        };
        let mut channel = || {
            let mut samples = Vec::new();
            while samples.len() < 50 * SAMPLE_RATE {
                samples.extend(if random.bool() {
                    voice.clone()
                } else {
                    vec![0.0; random.usize(..12 * SAMPLE_RATE)]
                });
            }
            samples.truncate(50 * SAMPLE_RATE + seed as usize);
            samples
        };
        let channels: Vec<_> = (0..1 + usize::from(cutting.split)).map(|_| channel()).collect();
        let pieces = pieces(&channels, cutting);
        let mut covered = vec![vec![0; channels[0].len()]; channels.len()];
        for (index, piece) in pieces.iter().enumerate() {
            assert!(
                seconds(piece.samples.len()) <= cutting.window_s
                    && piece.is_last == (index + 1 == pieces.len())
            );
            assert!(
                pieces[index + 1..].iter().all(|later| later.offset >= piece.settled.max(piece.offset)),
                "seed {seed}"
            );
            assert!(
                !piece.samples.split(|sample| *sample != 0.0).any(|zeros| zeros.len() > 3 * SAMPLE_RATE),
                "seed {seed}"
            );
            for count in &mut covered[piece.channel][piece.offset..piece.offset + piece.samples.len()] {
                assert!(*count == 0 || (piece.overlaps && cutting.overlap), "seed {seed}");
                *count += 1;
            }
        }
        assert_eq!(pieces[pieces.len() - 1].settled, channels[0].len());
        let lost = channels
            .iter()
            .flatten()
            .zip(covered.iter().flatten())
            .filter(|(sample, count)| sample.abs() > 0.05 && **count == 0);
        assert_eq!(lost.count(), 0, "seed {seed}");
    }
}
