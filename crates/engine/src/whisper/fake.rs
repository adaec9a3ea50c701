//! An engine with scripted delays and faults, for tests of scheduling and failure.
//!
//! `WHISPERQ_FAKE_ENGINE` turns it on and gives the milliseconds that a window takes. It transcribes a
//! window as its number of samples, and a window of one of the lengths below sets off a fault.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use whisperq_hub::variable;
use whisperq_model::{
    Engine, EngineInfo, Fault, Finished, Hypothesis, Segment, StepScope, Token, Window, WindowId,
};

use super::capabilities::Whisper;
use super::model::Model;
use super::network::features::Folding;
use crate::common::Settings;

const FAILS: usize = 1001;
const NEEDS_ALL_MEMORY: usize = 1002;
const PANICS: usize = 1003;
const ABORTS: usize = 1004;
const HANGS: usize = 1005;

pub struct Fake {
    info: EngineInfo,
    delay: Duration,
    running: VecDeque<(WindowId, Arc<Window>)>,
}

impl Fake {
    pub fn from_environment(model: Arc<Model>, settings: &Settings) -> Option<Self> {
        let delay = Duration::from_millis(variable("WHISPERQ_FAKE_ENGINE")?.parse().ok()?);
        let (batch_size, rows) = settings.batch_sizes(None);
        let info = EngineInfo {
            name: "fake",
            device: "none".into(),
            batch_size,
            rows,
            model: Arc::new(Whisper::new(model, Folding::Never, false)),
            mel: None,
            memory_budget: usize::MAX,
            bytes_per_window: 1,
            bytes_per_position: 0,
        };
        Some(Self { info, delay, running: VecDeque::new() })
    }
}

impl Engine for Fake {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault> {
        for (_, window) in batch {
            match window.samples.len() {
                NEEDS_ALL_MEMORY if batch.len() > 1 => return Err(Fault::OutOfMemory),
                PANICS => panic!("a scripted panic"),
                ABORTS => std::process::abort(),
                HANGS => std::thread::sleep(Duration::from_secs(3600)),
                _ => {}
            }
        }
        self.running.extend(batch.iter().cloned());
        Ok(())
    }

    fn step(&mut self, scope: StepScope) -> Vec<Finished> {
        let next = self.running.iter().position(|(_, window)| scope.includes(window));
        let Some((id, window)) = next.and_then(|next| self.running.remove(next)) else { return Vec::new() };
        std::thread::sleep(self.delay);
        let samples = window.samples.len();
        if samples == FAILS {
            return vec![(id, Err(Fault::Failed("a scripted fault".into())))];
        }
        let word = Token { id: 0, bytes: format!(" {samples}").into(), probability: 1.0, time: None };
        let segment = Segment { start: 0.0, end: window.seconds(), tokens: vec![word] };
        vec![(id, Ok(Hypothesis::new(window.model, window.likeliest(|_| Some(0.0)).0, vec![segment])))]
    }

    fn cancel(&mut self, id: WindowId) {
        self.running.retain(|(running, _)| *running != id);
    }
}
