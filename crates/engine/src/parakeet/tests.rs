//! The back ends against Transformers and one another, on a small generated checkpoint.

use std::sync::LazyLock;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use whisperq_model::{
    Engine, Fault, FeatureExtractor, Finished, ModelRef, Spectrogram, SpeechModel, StepScope, TokenId,
    Window, WindowId,
};

use super::engine::{Attempt, Parakeet};
use super::features::Mel;
use super::model::keywords::Keywords;
use super::network::{Backend, Encoded, Feed, Scores, Transition, ZERO_STATE};
use super::search::{Emission, Search};
use super::transducer::Bias;
use super::*;
use crate::checkpoint::Conversion;
use crate::common::ModelSettings;
use crate::ops::cpu::kernels::Kernels;
use crate::{Freshness, Prepared};

/// The generated checkpoint's, with the blank after them.
const TOKENS: [&str; 20] = [
    "<unk>", "▁", "a", "n", "e", "l", "s", "▁An", "▁an", "na", "ne", "▁A", "▁all", ".", "N", "A", "▁n",
    "▁el", "'", "▁us",
];

/// Written by `tests/fixtures/make_parakeet_reference.py`.
#[derive(serde::Deserialize)]
struct Reference {
    config: Value,
    /// Each one's name, shape, seed, centre and spread.
    tensors: Vec<(String, Vec<usize>, u64, f32, f32)>,
    samples: usize,
    mel: Vec<(usize, Vec<f32>)>,
    encoded: Vec<(usize, Vec<f32>)>,
    /// Each one's token, frame and duration.
    emissions: Vec<(TokenId, usize, usize)>,
}

static REFERENCE: LazyLock<Reference> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../../tests/fixtures/parakeet.json")).unwrap());

fn noise(seed: u64, index: usize) -> f32 {
    let x = (seed << 32) + index as u64;
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    (x >> 40) as f32 / (1 << 24) as f32 - 0.5
}

/// `change` gets the configuration, and `omitted` names a tensor to leave out.
fn prepare(change: impl FnOnce(&mut Value), omitted: &str) -> Result<Arc<Model>> {
    let folder = tempfile::tempdir()?;
    let mut config = REFERENCE.config.clone();
    change(&mut config);
    let vocab: serde_json::Map<_, _> = (0..).zip(TOKENS).map(|(id, text)| (text.into(), json!(id))).collect();
    let tokenizer = json!({"model": {"vocab": vocab}, "added_tokens": [{"id": 20, "content": "<blank>"}]});
    let tensors = REFERENCE.tensors.iter().filter(|tensor| tensor.0 != omitted);
    let tensors = tensors.map(|(name, shape, seed, centre, spread)| {
        let values = (0..shape.iter().product()).map(|index| noise(*seed, index) * spread + centre);
        (name, shape, values.collect::<Vec<f32>>())
    });
    let tensors: Vec<_> = tensors.collect();
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap())
    });
    std::fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None)?)?;
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    let name = folder.path().display().to_string();
    let settings = ModelSettings { name, revision: String::new(), cache_dir: folder.path().into() };
    Prepared::new(&settings, Freshness::Cached)?;
    Ok(Model::convert(&Conversion::new(&settings, folder.path().into())?)?.into())
}

fn model() -> Arc<Model> {
    static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| prepare(|_| {}, "").unwrap());
    MODEL.clone()
}

fn load(device: Device, kernels: Kernels) -> Parakeet {
    Parakeet::load(model(), device, &Settings { max_size: Some(20), ..Settings::tiny(kernels) }).unwrap()
}

fn engine(kernels: Kernels) -> Parakeet {
    load(Device::open(Some(false), 1).unwrap(), kernels)
}

/// With the padding and the products that it would have on CUDA.
fn as_on_cuda() -> Parakeet {
    load(Device::posing_as_cuda(), Kernels::Ggml)
}

fn speech() -> Vec<f32> {
    whisperq_audio::samples(&include_bytes!("../../../../tests/fixtures/weather.wav")[..]).unwrap()
}

/// The root mean square difference, as a share of that of the expected values.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt()
}

#[test]
fn features_encoder_output_and_tokens_are_those_of_transformers() {
    let spectrogram = Arc::new(Mel::new(128).spectrogram(&speech()[..REFERENCE.samples]));
    for (frame, expected) in &REFERENCE.mel {
        assert!(error(spectrogram.row(*frame), expected) < 2e-3, "frame {frame}");
    }
    // ggml computes in 16 bits, and the tuned kernels in 8.
    for (kernels, tolerance) in
        Kernels::tuned().map(|kernels| (kernels, 0.06)).chain([(Kernels::Ggml, 0.004)])
    {
        let mut engine = engine(kernels);
        let window = engine.backend.encode(&[(3, spectrogram.clone())]).unwrap()[0];
        let encoded = engine.backend.frames(window);
        assert_eq!(encoded.len(), 32 * 128);
        for (frame, expected) in &REFERENCE.encoded {
            let error = error(&encoded[frame * 128..][..128], expected);
            assert!(error < tolerance, "{kernels:?}: frame {frame} is off by {error}");
        }
        let emissions = transducer::decode(&engine.model, &mut *engine.backend, &[(window, Bias::default())]);
        let found: Vec<_> =
            emissions.unwrap()[0].iter().map(|it| (it.token, it.frame, it.duration)).collect();
        assert_eq!(found, REFERENCE.emissions, "{kernels:?}");
    }
}

type Running = (WindowId, Arc<Window>);

/// From the shortest to the longest.
fn windows() -> Vec<Running> {
    let samples = speech().repeat(12);
    let lengths = [0, 200, 1500, 20_000, 41_000, 120_000, 123_456, 480_000];
    (0..).zip(lengths).map(|(id, length)| (id, Window::plain(samples[..length].to_vec()).into())).collect()
}

fn run(engine: &mut Parakeet, windows: &[Running]) -> Vec<Finished> {
    engine.start(windows).unwrap();
    let mut outcomes: Vec<_> = (0..100).flat_map(|_| engine.step(StepScope::All)).collect();
    outcomes.sort_by_key(|(id, _)| *id);
    outcomes
}

#[test]
fn a_transcript_does_not_depend_on_its_batch_or_on_being_in_the_background() {
    for kernels in Kernels::tuned() {
        let mut engine = engine(kernels);
        let windows = windows();
        let alone: Vec<_> = windows.chunks(1).flat_map(|window| run(&mut engine, window)).collect();
        assert!(alone[7].1.as_ref().unwrap().tokens().count() > 50);
        assert_eq!(run(&mut engine, &windows), alone);

        let deferred =
            |(id, window): &Running| (*id, Window { background: true, ..(**window).clone() }.into());
        engine.start(&windows.iter().map(deferred).collect::<Vec<_>>()).unwrap();
        assert_eq!(
            (engine.step(StepScope::Foreground), engine.step(StepScope::All)),
            (Vec::new(), Vec::new())
        );
        // One is being encoded and one is waiting, and a request comes between the parts.
        [0, 7].into_iter().for_each(|id| engine.cancel(id));
        engine.start(&windows[..1]).unwrap();
        assert_eq!(engine.step(StepScope::Foreground), alone[..1]);
        assert_eq!(run(&mut engine, &[]), alone[1..7]);
    }
}

/// The encoder's output for each of `windows`.
fn frames(mut engine: Parakeet) -> Vec<Vec<f32>> {
    let attempts: Vec<_> = windows().iter().map(Attempt::first).collect();
    engine.encode(&attempts).unwrap().into_iter().map(|window| engine.backend.frames(window)).collect()
}

#[test]
#[ignore = "needs a GPU build; scripts/check-vulkan runs it"]
fn the_gpu_computes_what_the_cpu_computes() {
    let gpu = || load(Device::open(Some(true), 1).unwrap(), Kernels::Ggml);
    for (found, expected) in frames(gpu()).iter().zip(&frames(engine(Kernels::Ggml))) {
        let error = error(found, expected);
        assert!(error < 0.02, "{} frames are off by {error}", expected.len() / 128);
    }
    let [expected, found] =
        [engine(Kernels::Ggml), gpu()].map(|mut engine| probe::results(&mut engine, &speech()).unwrap());
    assert_eq!(probe::compare(&expected, &found), Ok(()));
}

#[test]
fn padding_on_a_gpu_changes_nothing() {
    let [expected, found, unpadded] =
        [engine(Kernels::Ggml), as_on_cuda(), engine(Kernels::Auto)].map(frames);
    for (found, expected) in found.iter().zip(&expected) {
        assert!(error(found, expected) < 2e-3, "{} frames", expected.len() / 128);
    }
    // The tuned kernels have no padding at all.
    assert!(found.iter().zip(&unpadded).all(|(found, expected)| error(found, expected) < 0.06));
}

fn tokens(finished: &[Finished]) -> Vec<Vec<TokenId>> {
    finished
        .iter()
        .map(|(_, result)| result.as_ref().unwrap().tokens().map(|token| token.id).collect())
        .collect()
}

/// Runs the windows on a GPU's graphs. Also returns the bytes that came back from the device for each row of a step.
fn on_a_gpu(windows: &[Running]) -> (Vec<Finished>, usize) {
    let device = Device::posing_as_cuda();
    let finished = run(&mut load(device.clone(), Kernels::Ggml), windows);
    // There are no fewer rows than tokens.
    let rows = tokens(&finished).concat().len();
    (finished, device.usage().downloaded_bytes / rows)
}

#[test]
fn a_gpu_decodes_a_batch_as_each_window_alone_and_sends_back_only_its_choices() {
    let windows = &windows()[..6];
    let mut plain = engine(Kernels::Ggml);
    let alone: Vec<_> = windows.chunks(1).flat_map(|window| run(&mut plain, window)).collect();
    let (together, bytes) = on_a_gpu(windows);
    assert_eq!(tokens(&together), tokens(&alone));
    assert!((12..40).contains(&bytes), "{bytes}");
}

#[test]
fn the_paths_of_a_keyword_search_keep_their_own_states() {
    let models: [Arc<dyn SpeechModel>; 1] = [model()];
    let keywords = ModelRef::all(&models)
        .next()
        .unwrap()
        .keywords(&["anna", "ella", "annals", "usa"].map(String::from), &[]);
    let plain = &windows()[3..5];
    let favouring =
        |(id, window): &Running| (*id, Window { keywords: keywords.clone(), ..(**window).clone() }.into());
    let windows: Vec<Running> = plain.iter().map(favouring).collect();
    let (found, _) = on_a_gpu(&windows);
    assert_ne!(tokens(&found), tokens(&on_a_gpu(plain).0));
    // Followed alone, the winning path has the probabilities that it had among the others.
    let mut engine = engine(Kernels::Ggml);
    for (window, (_, hypothesis)) in windows.iter().zip(&found) {
        let encoded = engine.encode(&[Attempt::first(window)]).unwrap()[0];
        let bias = Bias { keywords: window.1.keyword_search(), ..Bias::default() };
        let emissions =
            transducer::decode(&model(), &mut *engine.backend, &[(encoded, bias)]).unwrap().remove(0);
        let written: Vec<_> = emissions.iter().filter(|it| !it.text.is_empty()).map(|it| it.token).collect();
        assert!(hypothesis.as_ref().unwrap().tokens().map(|token| token.id).eq(written));
        let mut transition = Transition { before: ZERO_STATE, token: model().vocab.blank(), after: 1 };
        for Emission { token, frame, probability, .. } in emissions {
            let suppressed = Default::default();
            let feed =
                Feed { slot: encoded.slot, frame, transition, is_new: true, suppressed, has_keywords: true };
            let expected = engine.backend.step(&[feed]).unwrap()[0].logprobs[token as usize].exp();
            assert!(
                (probability - expected).abs() < 0.01 || probability == 0.5,
                "{probability} is not {expected}"
            );
            transition = Transition { before: transition.after, token, after: 3 - transition.after };
        }
    }
}

#[test]
fn a_step_on_a_gpu_can_be_replayed() {
    let mut engine = engine(Kernels::Ggml);
    let mut graphs =
        graph::Graphs::load(model(), Device::posing_as_cuda(), &engine.pool, &mut engine.info).unwrap();
    let encoded = graphs.encode(&[(0, engine.mel.spectrogram(&speech()).into())]).unwrap();
    transducer::decode(&model(), &mut graphs, &[(encoded[0], Bias::default())]).unwrap();
    assert!(graphs.stepper.program().unwrap().is_capturable());
}

#[test]
fn the_start_up_check_passes_and_notices_other_audio() {
    let expected = probe::results(&mut engine(Kernels::Ggml), &speech()).unwrap();
    assert_eq!(probe::compare(&expected, &probe::results(&mut as_on_cuda(), &speech()).unwrap()), Ok(()));
    let reversed: Vec<f32> = speech().into_iter().rev().collect();
    assert!(probe::compare(&expected, &probe::results(&mut as_on_cuda(), &reversed).unwrap()).is_err());
}

/// A back end whose LSTM starts from nothing in every step.
struct Forgetful(Box<dyn Backend>);

impl Backend for Forgetful {
    fn encode(&mut self, windows: &[(usize, Arc<Spectrogram>)]) -> Result<Vec<Encoded>, Fault> {
        self.0.encode(windows)
    }

    fn frames(&self, window: Encoded) -> Vec<f32> {
        self.0.frames(window)
    }

    fn step(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault> {
        let forget =
            |feed: &Feed| Feed { transition: Transition { before: ZERO_STATE, ..feed.transition }, ..*feed };
        self.0.step(&feeds.iter().map(forget).collect::<Vec<_>>())
    }
}

#[test]
fn on_generated_weights_the_check_notices_an_lstm_that_forgets() {
    let device = Device::open(Some(false), 1).unwrap();
    let mut engine =
        Parakeet::load(Model::generated(1).unwrap().into(), device, &Settings::tiny(Kernels::Ggml)).unwrap();
    let expected = probe::results(&mut engine, &speech()).unwrap();
    engine.backend = Box::new(Forgetful(engine.backend));
    let verdict = probe::compare(&expected, &probe::results(&mut engine, &speech()).unwrap());
    assert!(verdict.unwrap_err().contains("the scores of a step"));
}

#[test]
fn an_unfit_checkpoint_is_refused_with_the_cause() {
    let refusal = |path: &str, value: Value, omitted: &str| {
        format!("{:#}", prepare(|config| *config.pointer_mut(path).unwrap() = value, omitted).err().unwrap())
    };
    for (path, value, omitted, cause) in [
        ("/model_type", json!("parakeet_ctc"), "", "parakeet_ctc"),
        ("/encoder_config/subsampling_factor", json!(4), "", "subsampling_factor is 4"),
        ("/encoder_config/num_attention_heads", json!(0), "", "num_attention_heads is 0"),
        ("/encoder_config/intermediate_size", json!(512), "", "config.json implies [512, 256]"),
        ("/vocab_size", json!(21), "joint.head.weight", "joint.head.weight is missing"),
    ] {
        let message = refusal(path, value, omitted);
        assert!(message.contains(cause), "{message}");
    }
    let languages =
        |model: Arc<Model>| model.capabilities().languages.iter().map(|it| it.code()).collect::<Vec<_>>();
    assert_eq!(languages(model()), ["en"]);
    assert_eq!(
        languages(prepare(|config| config["languages"] = json!(["Turkish", "de"]), "").unwrap()),
        ["de", "tr"]
    );
}

/// Searches logits that depend on the frame alone. Each frame lists its likely tokens, and lasts one step.
fn searched(frames: &[Vec<(&str, f32)>], keywords: &[&str]) -> String {
    let model = model();
    let keywords = Keywords::new(
        &keywords.iter().map(|word| word.to_string()).collect::<Vec<_>>(),
        &[],
        &model.spellings,
    );
    let mut search = Search::new(&model, Some(&keywords), frames.len(), ());
    loop {
        let scores = |frame: usize| {
            let mut logprobs = vec![-50.0f32; model.config.vocab_size];
            for (text, logit) in &frames[frame] {
                logprobs[TOKENS.iter().position(|token| token == text).unwrap_or(TOKENS.len())] = *logit;
            }
            let total = logprobs.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            logprobs.iter_mut().for_each(|logit| *logit -= total);
            let (token, logprob) = (0..).zip(logprobs.clone()).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            Scores { token, logprob, duration: 1, logprobs }
        };
        let scores: Vec<Scores> = search.due().map(|path| scores(path.frame)).collect();
        if scores.is_empty() {
            return search.finish().iter().map(|Emission { text, .. }| &**text).collect();
        }
        search.advance(scores.into_iter());
    }
}

#[test]
fn a_keyword_wins_a_close_call_and_only_as_a_whole_word() {
    let said = |gap: f32, next: &'static str| {
        [vec![("▁an", 0.0)], vec![("ne", 0.0), ("na", -gap)], vec![("", 0.0)], vec![(next, 0.0)]]
    };
    assert_eq!(searched(&said(2.0, "."), &[]), " anne.");
    assert_eq!(searched(&said(2.0, "."), &["Anna"]), " Anna.");
    assert_eq!(searched(&said(2.0, ""), &["ANNA", "Ella"]), " ANNA");
    assert_eq!(searched(&said(2.0, "▁all"), &["anna  all"]), " anna all");
    assert_eq!(searched(&said(30.0, "."), &["Anna"]), " anne.");
    assert_eq!(searched(&said(2.0, "l"), &["Anna"]), " annel");
    assert_eq!(searched(&said(2.0, "."), &["Annas"]), " anne.");
    assert_eq!(searched(&said(2.0, "."), &["Anna", "Anne"]), " anne.");
    assert_eq!(searched(&[vec![("▁An", 0.0)], vec![("ne", 0.0), ("na", -1.0)]], &["anna"]), " Anna");
    assert_eq!(
        model().keyword_search(&["Anna".into(), "C++".into()], &["C#".into()]).unwrap().unspellable(),
        [1]
    );
}

#[test]
fn keywords_change_no_word_but_into_a_keyword() {
    let mut changed = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Every other frame begins a word, so that the words of both texts line up.
        let mut frame = |index: usize| {
            let choices: &[&str] =
                if index.is_multiple_of(2) { &["▁an", "▁el", "▁n"] } else { &["a", "ne", "na", "l"] };
            choices.iter().map(|text| (*text, random.f32() * 8.0)).collect::<Vec<_>>()
        };
        let frames: Vec<_> = (0..12).map(&mut frame).collect();
        let keywords = random.choose_multiple(["anna", "anne", "ella", "ell", "na", "anna ell", "annals"], 3);
        let plain = searched(&frames, &[]);
        let favoured = searched(&frames, &keywords);
        assert_eq!(plain.split(' ').count(), favoured.split(' ').count());
        for (_, word) in plain.split(' ').zip(favoured.split(' ')).filter(|(old, new)| old != new) {
            assert!(
                keywords.iter().any(|keyword| keyword.split(' ').any(|part| part == word)),
                "{seed}: {favoured}"
            );
            changed += 1;
        }
    }
    assert!(changed > 100);
}
