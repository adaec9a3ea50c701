//! The backends against one another, on a real model.

use std::sync::Arc;

use whisperq_model::{
    DecoderOptions, Engine, Fault, FeatureExtractor, Hypothesis, Segment, StepScope, Token, TokenId, Tokens,
    Window,
};

use super::engine::Batched;
use super::model::Model;
use super::network::features::Folding;
use super::network::mel::row_of;
use super::network::{Feed, Scores};
use crate::common::Settings;
use crate::ggml::Device;
use crate::ops::cpu::kernels::Kernels;

const HELLO: &str = "Hello and welcome. This recording was sent to a worker, which turned it into the words that you are reading now.";

/// Runs windows through an idle engine, as many at once as it takes, and returns results in order.
fn run_all(engine: &mut dyn Engine, windows: &[Window]) -> Result<Vec<Hypothesis>, Fault> {
    let windows: Vec<_> = (0..).zip(windows.iter().cloned().map(Arc::new)).collect();
    let mut outcomes = Vec::new();
    for batch in windows.chunks(engine.info().rows) {
        engine.start(batch)?;
        let expected = outcomes.len() + batch.len();
        while outcomes.len() < expected {
            outcomes.extend(engine.step(StepScope::All));
        }
    }
    outcomes.sort_by_key(|(id, _)| *id);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

pub fn load(settings: Settings) -> Batched {
    Batched::load(Model::tiny(), Device::open(settings.gpu, 2).unwrap(), &settings).unwrap()
}

fn engine(kernels: Kernels) -> Batched {
    load(Settings::tiny(kernels))
}

pub fn speech(path: &str) -> Vec<f32> {
    whisperq_audio::samples(std::fs::read(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap())
        .unwrap()
}

/// Different lengths, options and languages.
fn mixed_batch(model: &Model) -> Vec<Window> {
    let plain = |name: &str| Window::plain(speech(&format!("tests/fixtures/{name}")));
    vec![
        Window::plain(speech("samples/hello.ogg")),
        Window { decoder: DecoderOptions { timestamps: true, ..Default::default() }, ..plain("train.opus") },
        Window { languages: Vec::new(), ..plain("weather.wav") },
        Window {
            decoder: DecoderOptions { prompt: tokens(&model.vocab.encode(HELLO)), ..Default::default() },
            ..plain("kitchen.opus")
        },
    ]
}

fn texts(hypotheses: &[Hypothesis]) -> Vec<String> {
    let text = |hypothesis: &Hypothesis| {
        String::from_utf8(hypothesis.segments.iter().flat_map(|segment| segment.text()).collect()).unwrap()
    };
    hypotheses.iter().map(text).collect()
}

/// The log probabilities of the likely tokens at each step of a given transcript.
fn forced(engine: &mut Batched, samples: Vec<f32>) -> Vec<f32> {
    let special = engine.model.vocab.special.clone();
    let opening = [special.start, special.start + 1, special.transcribe, special.no_timestamps];
    let tokens = [&opening[..], &engine.model.vocab.encode(HELLO)].concat();
    engine.encode(&[(0, &Window::plain(samples))], engine.folding).unwrap();
    let step = |position: usize| {
        let feed =
            Feed { slot: 0, position, tokens: &tokens[position..=position], opening: false, sampling: true };
        let scores = engine.backend.decode(&[feed]).unwrap().remove(0);
        assert_eq!(scores.text[scores.best_text as usize], scores.best_text_logit);
        scores.text.into_iter().map(move |logit| logit - scores.text_total)
    };
    (0..tokens.len()).map(step).skip(opening.len() - 1).flatten().collect()
}

/// The root mean square difference, over the tokens that have a chance.
fn distance(reference: &[f32], other: &[f32]) -> f32 {
    let likely: Vec<f32> =
        reference.iter().zip(other).filter(|(a, _)| **a > -3.0).map(|(a, b)| (a - b).powi(2)).collect();
    (likely.iter().sum::<f32>() / likely.len() as f32).sqrt()
}

/// Written by `tests/fixtures/make_reference.py`.
#[derive(serde::Deserialize)]
struct Reference {
    mel: Vec<(usize, Vec<f32>)>,
    tokens: Vec<TokenId>,
    /// The highest after each token.
    logits: Vec<Vec<(usize, f32)>>,
}

#[test]
fn spectra_and_logits_are_those_of_transformers() {
    let reference: Reference =
        serde_json::from_str(include_str!("../../../../tests/fixtures/reference.json")).unwrap();
    let window = Window::plain(speech("tests/fixtures/weather.wav"));
    let spectrogram = engine(Kernels::Auto).mel.spectrogram(&window.samples);
    for (frame, expected) in &reference.mel {
        let found = spectrogram.row(row_of(&spectrogram, *frame));
        assert!(
            found.len() == 80 && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3),
            "frame {frame}"
        );
    }
    // ggml computes in 16 bits, and the tuned kernels in 8.
    for (kernels, tolerance) in [(Kernels::Ggml, 0.1), (Kernels::Auto, 0.25)] {
        let mut engine = engine(kernels);
        let mut errors = Vec::new();
        engine.encode(&[(0, &window)], Folding::Never).unwrap();
        for (position, expected) in reference.logits.iter().enumerate() {
            let feed = Feed {
                slot: 0,
                position,
                tokens: &reference.tokens[position..=position],
                opening: false,
                sampling: true,
            };
            let Scores { text, special, .. } = engine.backend.decode(&[feed]).unwrap().remove(0);
            let logits = [text, special].concat();
            let differences = || expected.iter().map(|(token, logit)| logits[*token] - logit);
            // A shift of all of a step's logits changes no probability.
            let shift = differences().sum::<f32>() / expected.len() as f32;
            errors.extend(differences().map(|difference| difference - shift));
        }
        let error = (errors.iter().map(|error| error * error).sum::<f32>() / errors.len() as f32).sqrt();
        println!("{kernels:?}: {error}");
        assert!(error < tolerance, "{kernels:?}: {error}");
    }
}

#[test]
fn tuned_kernels_stay_close_to_ggml() {
    let scores = |kernels| forced(&mut engine(kernels), speech("samples/hello.ogg"));
    let reference = scores(Kernels::Ggml);
    for kernels in Kernels::tuned() {
        let distance = distance(&reference, &scores(kernels));
        println!("{kernels:?}: {distance}");
        assert!(distance < 0.25, "{kernels:?}: {distance}");
    }
}

#[test]
fn folding_stays_close_to_the_full_window() {
    let scores = |fold| {
        forced(
            &mut load(Settings { fold_padding: Some(fold), ..Settings::tiny(Kernels::Ggml) }),
            speech("samples/hello.ogg"),
        )
    };
    let distance = distance(&scores(false), &scores(true));
    assert!(distance > 0.0 && distance < 0.4, "{distance}");
}

#[test]
fn a_model_that_must_detect_unfolded_still_folds_a_given_language() {
    let given = Window::plain(speech("tests/fixtures/weather.wav"));
    let windows = [Window { languages: Vec::new(), ..given.clone() }, given];
    let mut engine = engine(Kernels::Auto);
    let [never, mixed, always] = [Folding::Never, Folding::LanguageGiven, Folding::Always].map(|folding| {
        engine.folding = folding;
        run_all(&mut engine, &windows)
            .unwrap()
            .iter()
            .map(|hypothesis| hypothesis.no_speech_prob.unwrap())
            .collect::<Vec<_>>()
    });
    let near = |a: f32, b: f32| (a / b - 1.0).abs() < 1e-3;
    assert!(near(mixed[0], never[0]) && near(mixed[1], always[1]), "{never:?} {mixed:?} {always:?}");
    assert!(!near(never[0], always[0]), "{never:?} {always:?}");
}

#[test]
fn a_row_does_not_depend_on_its_batch_or_its_slot() {
    let model = Model::tiny();
    let windows = mixed_batch(&model);
    for kernels in [Kernels::Auto, Kernels::Ggml] {
        let mut engine = engine(kernels);
        let together = texts(&run_all(&mut engine, &windows).unwrap());
        for (text, word) in together.iter().zip(["recording", "platform", "windy", "garden"]) {
            assert!(text.contains(word), "{kernels:?}: {text}");
        }
        let alone: Vec<Hypothesis> =
            windows.chunks(1).flat_map(|window| run_all(&mut engine, window).unwrap()).collect();
        assert_eq!(together, texts(&alone), "{kernels:?}");
    }
}

#[test]
fn a_short_row_leaves_first_and_its_place_is_refilled() {
    let model = Model::tiny();
    let windows: Vec<_> = (0..).zip(mixed_batch(&model).into_iter().map(Arc::new)).collect();
    let mut engine = load(Settings { max_inflight: Some(1), ..Settings::tiny(Kernels::Auto) });
    engine.start(&windows[..3]).unwrap();
    assert_eq!(engine.start(&windows[3..]), Err(Fault::OutOfMemory));
    let next = |engine: &mut Batched| {
        std::iter::repeat_with(|| engine.step(StepScope::All)).flatten().next().unwrap()
    };
    assert_eq!(next(&mut engine).0, 2);
    engine.start(&windows[3..]).unwrap();
    engine.cancel(0);
    assert_eq!(next(&mut engine).0, 1);
    assert!(texts(&[next(&mut engine).1.unwrap()])[0].contains("garden"));
    assert!(engine.slots.iter().all(Option::is_none));
}

#[test]
fn a_background_window_waits_out_foreground_turns_and_gives_the_same_text() {
    let samples = speech("samples/hello.ogg");
    let mut engine = engine(Kernels::Auto);
    let plain = Window::plain(samples);
    engine.start(&[(0, Window { background: true, ..plain.clone() }.into())]).unwrap();
    assert!(engine.step(StepScope::All).is_empty());
    engine.start(&[(1, plain.into())]).unwrap();
    let mut next = |turn| std::iter::repeat_with(|| engine.step(turn)).flatten().next().unwrap();
    let short = next(StepScope::Foreground);
    let background = next(StepScope::All);
    assert_eq!((short.0, background.0, short.1.unwrap()), (1, 0, background.1.unwrap()));
}

#[test]
fn a_prefix_is_kept_and_the_model_goes_on_from_it() {
    let prefix = Model::tiny().vocab.encode("Hallo and welcome. This recording was sent");
    for (kernels, timestamps) in [(Kernels::Auto, true), (Kernels::Ggml, false)] {
        let window = Window {
            decoder: DecoderOptions { timestamps, ..beginning_with(&prefix) },
            align: true,
            ..Window::plain(speech("samples/hello.ogg"))
        };
        let text = texts(&run_all(&mut engine(kernels), &[window]).unwrap()).remove(0);
        assert!(text.starts_with(" Hallo and welcome. This recording was sent to a worker"), "{text}");
        assert!(text.ends_with("a file of your own."), "{text}");
    }
}

#[test]
fn the_backends_align_alike() {
    let window = Window { align: true, ..Window::plain(speech("tests/fixtures/weather.wav")) };
    let [tuned, stock] = [Kernels::Auto, Kernels::Ggml].map(|kernels| {
        // In the second slot, so that a wrong offset into the caches shows.
        let windows = [Window::plain(speech("tests/fixtures/train.opus")), window.clone()];
        let hypothesis = run_all(&mut engine(kernels), &windows).unwrap();
        hypothesis[1].tokens().map(|token| token.time.clone().unwrap().start).collect::<Vec<_>>()
    });
    assert!(tuned.is_sorted() && tuned[tuned.len() - 1] > 2.0, "{tuned:?}");
    assert!(tuned.iter().zip(&stock).all(|(a, b)| (a - b).abs() < 0.11), "{tuned:?} {stock:?}");
}

/// Equal windows finish in the same step, and are aligned in one pass.
#[test]
fn word_times_are_the_same_in_a_batch_and_beside_the_steps() {
    let window =
        |name: &str| Window { align: true, ..Window::plain(speech(&format!("tests/fixtures/{name}"))) };
    let windows = ["weather.wav", "train.opus", "weather.wav"].map(window);
    let mut engine = engine(Kernels::Auto);
    let alone: Vec<Hypothesis> =
        windows.chunks(1).flat_map(|window| run_all(&mut engine, window).unwrap()).collect();
    assert!(alone.iter().flat_map(Hypothesis::tokens).all(|token| token.time.is_some()));
    engine.is_gpu = true;
    let prepared = windows
        .map(|window| Window { spectrogram: Some(engine.mel.spectrogram(&window.samples).into()), ..window });
    assert_eq!(run_all(&mut engine, &prepared).unwrap(), alone);
}

#[test]
#[ignore = "needs a GPU build; scripts/check-vulkan runs it"]
fn the_gpu_hears_what_the_cpu_hears() {
    let model = Model::tiny();
    let windows: Vec<_> =
        mixed_batch(&model).into_iter().map(|window| Window { align: true, ..window }).collect();
    let [cpu, gpu] = [false, true].map(|gpu| {
        let mut engine = load(Settings { gpu: Some(gpu), ..Settings::tiny(Kernels::Ggml) });
        let hypothesis = run_all(&mut engine, &windows).unwrap();
        println!("{}: {:?}", engine.info.device, texts(&hypothesis));
        let segments = hypothesis.iter().flat_map(|hypothesis| &hypothesis.segments);
        let onsets =
            hypothesis.iter().flat_map(Hypothesis::tokens).map(|token| token.time.clone().unwrap().start);
        (
            segments.map(|segment| (segment.start, segment.end, segment.text())).collect::<Vec<_>>(),
            onsets.collect::<Vec<_>>(),
        )
    });
    assert_eq!(cpu.0, gpu.0);
    assert!(cpu.1.iter().zip(&gpu.1).all(|(a, b)| (a - b).abs() < 0.11), "{:?} {:?}", cpu.1, gpu.1);
}

fn tokens(ids: &[TokenId]) -> Tokens {
    let tokens = ids.iter().map(|id| Token { id: *id, ..Default::default() }).collect();
    let segment = Segment { start: 0.0, end: 0.0, tokens };
    Hypothesis::new(0, whisperq_protocol::language::Language::ENGLISH, vec![segment]).prefix(ids.len())
}

pub fn beginning_with(ids: &[TokenId]) -> DecoderOptions {
    DecoderOptions { prefix: tokens(ids), ..Default::default() }
}
