//! What a GPU needs of the graphs, as far as a CPU can show it.

use std::sync::Arc;

use whisperq_model::{Engine, FeatureExtractor, TokenId};

use super::*;
use crate::common::Settings;
use crate::ops::graph::TILE;
use crate::whisper::engine::Batched;
use crate::whisper::model::{Dims, WINDOW_SAMPLES};
use crate::whisper::network::features::positions;
use crate::whisper::network::mel::Mel;
use crate::whisper::tests::speech;

/// With the shapes and products that it would have on CUDA.
fn as_on_cuda(model: &Arc<Model>, rows: usize) -> Graphs {
    let settings = Settings { max_size: None, ..Settings::tiny(crate::Kernels::Ggml) };
    let device = Device::posing_as_cuda();
    let mut info = EngineInfo {
        rows,
        ..Batched::load(model.clone(), device.clone(), &settings).unwrap().info().clone()
    };
    let pool = rayon::ThreadPoolBuilder::new().build().unwrap();
    let mut graphs = Graphs::load(model.clone(), device, &pool, &mut info).unwrap();
    graphs.pass_positions = encode::pass_positions(model.dims(), usize::MAX);
    graphs
}

fn features(model: &Model, samples: &[f32]) -> Features {
    Features::new(Mel::new(&model.header.mel_filters).spectrogram(samples).into(), true)
}

fn feed(slot: Slot, position: usize, tokens: &[TokenId]) -> Feed<'_> {
    Feed { slot, position, tokens, opening: false, sampling: false }
}

#[test]
fn any_batch_is_split_within_the_limits_of_cuda() {
    let model = Model::tiny();
    let mel = Mel::new(&model.header.mel_filters);
    let sizes = [1, 2_000, 160_000, 400_000, 459_000, WINDOW_SAMPLES].map(|samples| {
        let features = Features::new(mel.spectrogram(&vec![0.0; samples]).into(), true);
        assert_eq!(features.len(), positions(samples, true).len());
        (features.len(), features.frames.len())
    });
    // In one pass, as many full windows overflow the grid.
    assert!(22 * sizes[5].1 > 65_535);
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (width, heads) = *random.choice(&[(384, 6), (1280, 20), (8192, 128)]).unwrap();
        let dims = Dims { width, heads, ..*model.dims() };
        let kinds = &sizes[random.usize(..sizes.len())..];
        let batch: Vec<_> = (0..random.usize(1..=1024)).map(|_| *random.choice(kinds).unwrap()).collect();
        let lengths: Vec<usize> = batch.iter().map(|(positions, _)| *positions).collect();
        let passes = encode::passes(&lengths, encode::pass_positions(&dims, usize::MAX));
        for pass in &passes {
            let length = pass.iter().map(|index| lengths[*index]).max().unwrap().next_multiple_of(TILE);
            let frames: usize = pass.iter().map(|index| batch[*index].1).sum();
            assert!(frames + TILE < 65_535 && pass.len() * length < 65_535);
            assert!(pass.len() * length * (4 * width).max(heads * length) <= i32::MAX as usize);
        }
        let mut encoded = passes.concat();
        encoded.sort_unstable();
        assert!(encoded.into_iter().eq(0..batch.len()));
        let sequences = Caches::sequences_for(Caches::most_windows(&dims));
        assert!(sequences * cache::AUDIO_ROOM * 4 * width <= i32::MAX as usize);
    }
    assert_eq!(encode::passes(&[200, 1500, 250, 1400], 16_000), [[1, 3], [2, 0]]);
}

#[test]
fn a_step_can_be_replayed_and_has_few_launches() {
    let model = Model::tiny();
    let mut graphs = as_on_cuda(&model, 64);
    let layers = model.dims().decoder_layers;
    graphs.step(Shape { rows: 64, text: 256, audio: 256 }, &[]).unwrap();
    let program = graphs.stepper.program().unwrap();
    assert!(program.is_capturable());
    assert_eq!((program.operations(), program.fused_sums()), (22 * layers + 17, 3 * layers));

    let rows_run_for_one = |graphs: &mut Graphs| {
        graphs.step(Shape { rows: 1, text: 256, audio: 256 }, &[]).unwrap();
        graphs.stepper.rows()
    };
    assert_eq!(rows_run_for_one(&mut graphs), 64);
    graphs.fit_next_step();
    assert_eq!(rows_run_for_one(&mut graphs), 1);
    assert!(graphs.stepper.program().unwrap().is_capturable());
}

#[test]
fn a_full_window_uploads_little_more_than_its_spectrum() {
    let model = Model::tiny();
    let mut graphs = as_on_cuda(&model, 1);
    let before = graphs.net.device.usage().uploaded_bytes;
    graphs.encode(&[(0, features(&model, &vec![0.1; WINDOW_SAMPLES]))]).unwrap();
    (0..20).for_each(|position| drop(graphs.decode(&[feed(0, position, &[7])]).unwrap()));
    let beyond = graphs.net.device.usage().uploaded_bytes - before - 3000 * model.dims().mels * 4;
    assert!(beyond < 100_000, "{beyond}");
}

/// Windows come, go and are moved, with prompts and alignment in between. Each must keep the scores
/// that it has alone.
#[test]
fn windows_keep_their_scores_while_the_rows_are_packed() {
    let model = Model::tiny();
    let samples = speech("samples/hello.ogg");
    let clips = [&samples[..20_000], &samples[30_000..38_000], &samples[50_000..90_000]]
        .map(|clip| features(&model, clip));
    let special = &model.vocab.special;
    let mut tokens = vec![special.start, special.start + 1, special.transcribe];
    tokens.extend(model.vocab.encode(&"Hello and welcome to the recording. ".repeat(12)));
    let prefill = |slot| Prefill { feed: feed(slot, 0, &tokens[..9]), positions: 20 };

    let mut graphs = as_on_cuda(&model, 19);
    let alone = clips.each_ref().map(|clip| {
        graphs.encode(&[(0, clip.clone())]).unwrap();
        let step =
            |position| graphs.decode(&[feed(0, position, &tokens[position..=position])]).unwrap().remove(0);
        let scores: Vec<Scores> = (0..60).map(step).collect();
        (scores, graphs.prefill(&[prefill(0)]).unwrap().concat().concat())
    });
    let assert_near = |found: &[f32], expected: &[f32]| {
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.2));
    };

    let mut random = fastrand::Rng::with_seed(1);
    let mut running: Vec<(Slot, usize)> = (0..19).map(|slot| (slot, 0)).collect();
    graphs
        .encode(&running.iter().map(|(slot, _)| (*slot, clips[slot % 3].clone())).collect::<Vec<_>>())
        .unwrap();
    for step in 0.. {
        let run = |(slot, fed): &(Slot, usize)| feed(*slot, *fed, &tokens[*fed..fed + random.usize(1..3)]);
        let feeds: Vec<Feed> = running.iter().map(run).collect();
        for ((scores, feed), (slot, fed)) in
            graphs.decode(&feeds).unwrap().iter().zip(&feeds).zip(&mut running)
        {
            *fed += feed.tokens.len();
            assert_near(&scores.special, &alone[*slot % 3].0[*fed - 1].special);
        }
        let highest = running.iter().map(|(slot, _)| graphs.net.caches.entry(*slot).sequence).max().unwrap();
        assert!(highest < graphs.net.round_rows(running.len()));

        random.shuffle(&mut running);
        let leaving: Vec<_> = running
            .split_off(running.len().saturating_sub(2))
            .iter()
            .map(|(slot, _)| prefill(*slot))
            .collect();
        for (prefill, head_scores) in leaving.iter().zip(graphs.prefill(&leaving).unwrap()) {
            assert_near(&head_scores.concat(), &alone[prefill.feed.slot % 3].1);
            graphs.release(prefill.feed.slot);
        }
        if step % 3 == 1 {
            let slot = leaving[0].feed.slot;
            graphs.encode(&[(slot, clips[slot % 3].clone())]).unwrap();
            running.push((slot, 0));
        }
        if running.is_empty() {
            break;
        }
    }
}
