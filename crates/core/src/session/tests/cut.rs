//! The voice detector and the cutter together.

use whisperq_audio::level::amplitude;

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

fn spans(
    samples: &[Vec<f32>],
    cutting: Cutting,
    detection: Detection,
    live: Option<Endpointing>,
) -> Vec<Span> {
    let mut channels = Channels::new(cutting, detection, live);
    channels.push(samples);
    channels.ended = true;
    std::iter::from_fn(|| channels.next()).collect()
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
        assert!(
            spans(&[sound], CUTTING, Detection::Signal, None).iter().all(|span| span.samples.is_empty()),
            "{name}"
        );
    }
}

#[test]
fn a_split_channel_keeps_a_quiet_speaker_and_not_an_echo() {
    let voice = speech();
    let other =
        whisperq_audio::samples(&include_bytes!("../../../../../tests/fixtures/train.opus")[..]).unwrap();
    for detection in [Detection::Signal, silero()] {
        let faint_side = |faint: &[f32], gain: f32| {
            let faint = sum(&scaled(faint, gain), &noise(voice.len(), 1e-4));
            let cutting = Cutting { split: true, ..CUTTING };
            let spans = spans(&[voice.clone(), faint], cutting, detection.clone(), None)
                .into_iter()
                .filter(|span| span.channel == 1);
            spans
                .fold((0, 0), |(kept, listed), span| (kept + span.samples.len(), listed + span.skipped.len()))
        };
        for (delay, gain) in [(0, 0.02), (800, 0.1), (4700, 0.02)] {
            let (kept, listed) = faint_side(&[&vec![0.0; delay], &voice[..]].concat(), gain);
            assert!(kept == 0 && listed > 0, "{delay}: {kept} {listed}");
        }
        assert_eq!(faint_side(&other.repeat(2), 0.02), (voice.len(), 0));
    }
}

#[test]
fn quiet_and_oversized_samples_come_out_at_an_ordinary_level() {
    for gain in [1e-3, 1.0, 32_768.0] {
        let peak = amplitude(&spans(&[scaled(&speech(), gain)], CUTTING, silero(), None)[0].samples);
        assert!((0.1..=1.0).contains(&peak), "{gain}: {peak}");
    }
}

#[test]
fn windows_hold_all_speech_in_order_and_little_silence() {
    let voice = speech();
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let cutting = Cutting {
            window: [16_000, 116_800, 480_000][seed as usize % 3],
            split: seed % 2 == 0,
            overlap: random.bool(),
        };
        let live = (seed % 4 == 3).then_some(LIVE);
        let detection = if seed % 5 < 2 { Detection::Signal } else { silero() };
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
            // A scrap of a word at the very end is no speech.
            let scrap = samples.iter().rev().take(SAMPLE_RATE).position(|sample| *sample == 0.0).unwrap_or(0);
            samples.iter_mut().rev().take(scrap).for_each(|sample| *sample = 0.0);
            samples
        };
        let channels: Vec<_> = (0..1 + usize::from(cutting.split)).map(|_| channel()).collect();
        let spans = spans(&channels, cutting, detection, live);
        let mut covered = vec![vec![0; channels[0].len()]; channels.len()];
        for (index, span) in spans.iter().enumerate() {
            assert!(span.samples.len() <= cutting.window, "seed {seed}");
            let mut later =
                spans[index + 1..].iter().filter(|later| live.is_none() || later.channel == span.channel);
            assert!(later.all(|later| later.offset >= span.settled), "seed {seed}");
            assert!(
                !span.samples.split(|sample| *sample != 0.0).any(|zeros| zeros.len() > 3 * SAMPLE_RATE),
                "seed {seed}"
            );
            for count in &mut covered[span.channel][span.offset..span.offset + span.samples.len()] {
                assert!(*count == 0 || (span.overlaps && cutting.overlap), "seed {seed}");
                *count += 1;
            }
        }
        assert_eq!(spans[spans.len() - 1].settled, channels[0].len());
        let lost = channels
            .iter()
            .flatten()
            .zip(covered.iter().flatten())
            .filter(|(sample, count)| sample.abs() > 0.05 && **count == 0);
        assert_eq!(lost.count(), 0, "seed {seed}");
    }
}
