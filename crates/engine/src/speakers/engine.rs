//! Segments stretches of audio, and makes a print of each piece.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use whisperq_model::{Fault, HOP, Piece, VoiceEngine};
use whisperq_protocol::{SAMPLE_RATE, seconds};

use super::archive::Archive;
use super::cpu::Tuned;
use super::embedding::Embedding;
use super::features::{Banks, standardised};
use super::files::SpeakerFiles;
use super::graph::Graphs;
use super::layers::Loaded;
use super::pieces::{Tracks, windows};
use super::segmentation::Segmentation;
use crate::common::Settings;
use crate::common::spectrogram::FRAME;
use crate::ggml::{Device, Workspace};
use crate::ops::cpu::Cpu;
use crate::ops::cpu::kernels::{InstructionSet, Simd, WithSimd};
use crate::ops::tensor::dot;

/// A print is made of a multiple of this many frames, so that a GPU has few lengths to batch.
const FRAME_STEP: usize = 10;
/// Fewer frames say nothing of a voice.
const LEAST_FRAMES: usize = 20;
/// The seconds of audio in a step, for each thread and for a GPU. Other work waits for a step.
const STEP_S_PER_THREAD: usize = 15;
const GPU_STEP_S: usize = 600;

pub(super) struct Networks {
    pub segmentation: Box<dyn Loaded>,
    pub embedding: Box<dyn Loaded>,
}

struct Speakers {
    networks: Networks,
    banks: Banks,
    pool: Arc<ThreadPool>,
    device: String,
    step_s: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub segmentation: &'a Archive,
    pub embedding: &'a Archive,
    pub pool: &'a Arc<ThreadPool>,
}

impl WithSimd for Source<'_> {
    type Output = Result<Networks>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<Networks> {
        let storage = Cpu::new(simd);
        let pool = || self.pool.clone();
        Ok(Networks {
            segmentation: Box::new(Tuned {
                simd,
                pool: pool(),
                network: Segmentation::load(self.segmentation, &storage)?,
            }),
            embedding: Box::new(Tuned {
                simd,
                pool: pool(),
                network: Embedding::load(self.embedding, &storage)?,
            }),
        })
    }
}

impl Source<'_> {
    pub fn as_graphs(self, device: &Device) -> Result<Networks> {
        let workspace = || Workspace::new(device);
        Ok(Networks {
            segmentation: Box::new(Graphs {
                workspace: workspace(),
                network: Segmentation::load(self.segmentation, device)?,
            }),
            embedding: Box::new(Graphs {
                workspace: workspace(),
                network: Embedding::load(self.embedding, device)?,
            }),
        })
    }
}

/// A GPU gets only CAM++. The segmentation's LSTMs take 4,700 small steps in a row, and each would be a dozen launches there.
pub fn load_speakers(files: &SpeakerFiles, settings: &Settings) -> Result<Box<dyn VoiceEngine>> {
    let pool = ThreadPoolBuilder::new().num_threads(settings.threads);
    let pool = Arc::new(pool.thread_name(|index| format!("kernels-voices-{index}")).build()?);
    let source = Source {
        segmentation: &Archive::read(&files.segmentation)?,
        embedding: &Archive::read(&files.embedding)?,
        pool: &pool,
    };
    let networks = match InstructionSet::choose(settings.kernels) {
        Some(kernels) => kernels.dispatch(source)?,
        None => source.as_graphs(&Device::open(Some(false), settings.threads)?)?,
    };
    let step_s = STEP_S_PER_THREAD * settings.threads;
    let mut speakers =
        Speakers { networks, banks: Banks::new(), pool: pool.clone(), device: "CPU".into(), step_s };
    let device = settings.open_device()?;
    if device.is_gpu()
        && let Err(error) = speakers.move_to(&device, source)
    {
        tracing::warn!(cause = format!("{error:#}"), "the speaker models stay on the CPU");
    }
    Ok(Box::new(speakers))
}

fn noise(samples: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..samples).map(|at| (random.f32() - 0.5) * (at as f32 / 900.0).sin()).collect()
}

impl Speakers {
    fn move_to(&mut self, device: &Device, source: Source) -> Result<()> {
        let mut embedding =
            Graphs { workspace: Workspace::new(device), network: Embedding::load(source.embedding, device)? };
        // Two inputs of one length share a graph.
        let inputs =
            Vec::from_iter(noise(2 * SAMPLE_RATE).chunks(SAMPLE_RATE).map(|piece| self.banks.of(piece)));
        for (expected, found) in
            self.networks.embedding.run(&inputs)?.into_iter().zip(embedding.run(&inputs)?)
        {
            ensure!(dot(&unit(expected)?, &unit(found)?) > 0.99, "the device's voice print is not the CPU's");
        }
        self.networks.embedding = Box::new(embedding);
        self.device = device.description();
        self.step_s = GPU_STEP_S;
        Ok(())
    }

    /// The banks of the middle of these samples, end to end. `None` if they are too few.
    fn banks(banks: &Banks, samples: &[f32], ranges: &[Range<usize>]) -> Option<(Vec<f32>, f32)> {
        let joined = Vec::from_iter(ranges.iter().map(|range| &samples[range.clone()])).concat();
        let frames =
            Some(Banks::frames(joined.len()) / FRAME_STEP * FRAME_STEP).filter(|it| *it >= LEAST_FRAMES)?;
        let length = (frames - 1) * HOP + FRAME;
        Some((banks.of(&joined[(joined.len() - length) / 2..][..length]), seconds(joined.len()) as f32))
    }
}

fn unit(mut print: Vec<f32>) -> Result<Vec<f32>, Fault> {
    let length = Some(dot(&print, &print).sqrt())
        .filter(|length| length.is_normal())
        .ok_or_else(Fault::not_a_number)?;
    print.iter_mut().for_each(|value| *value /= length);
    Ok(print)
}

impl VoiceEngine for Speakers {
    fn device(&self) -> String {
        self.device.clone()
    }

    fn step_samples(&self) -> usize {
        self.step_s * SAMPLE_RATE
    }

    fn run(&mut self, stretches: &[Arc<[f32]>]) -> Result<Vec<Vec<Piece>>, Fault> {
        let Self { networks, banks, pool, .. } = self;
        let inputs = |samples: &Arc<[f32]>| {
            let input = |window: Range<usize>| {
                standardised(&samples[window.start..samples.len().min(window.end)], window.len())
            };
            Vec::from_iter(windows(samples.len()).into_iter().map(input))
        };
        let inputs: Vec<Vec<f32>> = pool.install(|| stretches.par_iter().flat_map_iter(inputs).collect());
        let mut logits = networks.segmentation.run(&inputs)?.into_iter();
        let mut found = Vec::new();
        for (stretch, samples) in stretches.iter().enumerate() {
            let own: Vec<_> = logits.by_ref().take(windows(samples.len()).len()).collect();
            found.extend(
                Tracks::new(samples.len(), &own)
                    .pieces()
                    .into_iter()
                    .map(|(piece, alone)| (stretch, piece, alone)),
            );
        }
        let features = |(stretch, piece, alone): &mut (usize, Piece, Vec<Range<usize>>)| {
            let (features, seconds) = Self::banks(banks, &stretches[*stretch], alone)?;
            piece.alone_s = seconds;
            Some(features)
        };
        let features: Vec<Vec<f32>> = pool.install(|| found.par_iter_mut().filter_map(features).collect());
        let printed = found.iter_mut().filter(|(_, piece, _)| piece.alone_s > 0.0);
        for ((_, piece, _), print) in printed.zip(networks.embedding.run(&features)?) {
            piece.print = unit(print)?;
        }
        let mut pieces = vec![Vec::new(); stretches.len()];
        found.into_iter().for_each(|(stretch, piece, _)| pieces[stretch].push(piece));
        Ok(pieces)
    }

    fn warm_up(&mut self, samples: usize) -> Result<(), Fault> {
        let noise = noise(samples);
        self.networks.segmentation.run(&[standardised(&noise, windows(samples)[0].len())])?;
        let features: Vec<_> =
            noise.chunks_exact(2 * SAMPLE_RATE).map(|piece| self.banks.of(piece)).collect();
        self.networks.embedding.run(&features).map(drop)
    }
}
