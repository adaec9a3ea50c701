//! The speaker models on the inference thread. A batch waits here, and each step runs some of it to the end.

use std::sync::Arc;
use std::time::Instant;

use whisperq_core::schedule::Capacity;
use whisperq_model::{Fault, Piece, StepScope, VoiceEngine, WindowId};
use whisperq_protocol::SAMPLE_RATE;

/// Only the spans of a step take memory beyond their samples, a few megabytes for each thread.
pub const CAPACITY: Capacity = Capacity { batch_size: 32, rows: 64, memory: usize::MAX, window_cost: 0 };
const TRIAL_SAMPLES: usize = 8 * SAMPLE_RATE;

#[derive(Default)]
pub struct VoiceQueue {
    engine: Option<Box<dyn VoiceEngine>>,
    waiting: Vec<Waiting>,
}

struct Waiting {
    id: WindowId,
    samples: Arc<[f32]>,
    is_background: bool,
}

impl VoiceQueue {
    /// Returns the seconds that a sample takes.
    pub fn load(&mut self, mut engine: Box<dyn VoiceEngine>) -> Result<f64, Fault> {
        let began = Instant::now();
        engine.warm_up(TRIAL_SAMPLES)?;
        let took = began.elapsed();
        tracing::info!(device = engine.device(), "loaded the speaker models");
        self.engine = Some(engine);
        Ok(took.as_secs_f64() / TRIAL_SAMPLES as f64)
    }

    pub fn push(&mut self, id: WindowId, samples: Arc<[f32]>, is_background: bool) {
        self.waiting.push(Waiting { id, samples, is_background });
    }

    pub fn cancel(&mut self, id: WindowId) {
        self.waiting.retain(|waiting| waiting.id != id);
    }

    /// A step of all spans begins with the oldest, so that background work gets the time that the scheduler gives it.
    pub fn step(&mut self, scope: StepScope) -> Vec<(WindowId, Result<Vec<Piece>, Fault>)> {
        let mut room = self.engine.as_ref().map_or(usize::MAX, |engine| engine.step_samples());
        let is_due = |waiting: &mut Waiting| {
            let is_due = room > 0 && (scope == StepScope::All || !waiting.is_background);
            room = room.saturating_sub(if is_due { waiting.samples.len() } else { 0 });
            is_due
        };
        let (ids, spans): (Vec<_>, Vec<_>) =
            self.waiting.extract_if(.., is_due).map(|it| (it.id, it.samples)).unzip();
        ids.into_iter().zip(self.run(&spans)).collect()
    }

    /// Spans that fail together are halved, until a fault is down to the one that causes it.
    fn run(&mut self, spans: &[Arc<[f32]>]) -> Vec<Result<Vec<Piece>, Fault>> {
        let engine =
            self.engine.as_mut().ok_or_else(|| Fault::Failed("the speaker models are not loaded".into()));
        match engine.and_then(|engine| engine.run(spans)) {
            Ok(pieces) => pieces.into_iter().map(Ok).collect(),
            Err(_) if spans.len() > 1 => {
                spans.chunks(spans.len().div_ceil(2)).flat_map(|half| self.run(half)).collect()
            }
            Err(fault) => vec![Err(fault)],
        }
    }
}
