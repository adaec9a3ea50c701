//! Where the inference thread's time goes, with an engine's graphs kept full.
//!
//! A CPU is given the shapes that a GPU gets, so the host's share can be measured without one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use whisperq_model::{Engine, StepScope, Window, WindowId};
use whisperq_protocol::seconds;

use crate::common::Settings;
use crate::families::Prepared;
use crate::ggml::Device;
use crate::ops::cpu::kernels::Kernels;

#[derive(Clone, Copy)]
pub struct Workload {
    pub windows: usize,
    pub samples: usize,
    /// A window is cancelled after this many decoder steps, so that weights without meaning can be timed.
    pub steps: usize,
}

/// Times and bytes are for one window.
#[derive(Serialize)]
pub struct Timing {
    device: String,
    rows: usize,
    folded: bool,
    audio_s_per_s: f64,
    /// On the inference thread, outside the graphs. Includes copies to and from the device.
    host_ms: f64,
    encoder_ms: f64,
    decoder_ms: f64,
    /// On other threads, and in none of the above.
    spectrogram_ms: f64,
    uploaded_bytes: usize,
    downloaded_bytes: usize,
    /// Operations in the last step's graph, not counting views.
    step_operations: usize,
}

pub fn time(model: Prepared, workload: Workload, settings: &Settings) -> Result<Timing> {
    let settings = Settings { kernels: Kernels::Ggml, ..settings.clone() };
    let device = &settings.open_device()?.with_padding();
    let engine = &mut *model.0.load(device.clone(), &settings)?;
    let mut random = fastrand::Rng::with_seed(0);
    let window = Window::plain((0..workload.samples).map(|_| random.f32() - 0.5).collect());
    let began = Instant::now();
    let window = Arc::new(Window { spectrogram: Some(engine.mel().of_window(&window).into()), ..window });
    let spectrogram = began.elapsed();

    // The first run loads the device's kernels and grows its scratch memory.
    let first = Workload { windows: workload.windows.min(engine.info().rows), steps: 2, ..workload };
    run(engine, device, &window, first)?;
    let before = device.usage();
    let began = Instant::now();
    let (encoder, ended_early) = run(engine, device, &window, workload)?;
    let wall = began.elapsed();
    let after = device.usage();
    ensure!(
        ended_early == 0 || engine.decodes_in_one_step(),
        "{ended_early} windows ended before {} steps",
        workload.steps
    );

    let info = engine.info();
    let computing = after.computing - before.computing;
    let each = |time: Duration| time.as_secs_f64() * 1000.0 / workload.windows as f64;
    Ok(Timing {
        device: info.device.clone(),
        rows: info.rows,
        folded: info.model.capabilities().folds_padding,
        audio_s_per_s: seconds(workload.samples * workload.windows) / wall.as_secs_f64(),
        host_ms: each(wall - computing),
        encoder_ms: each(encoder),
        decoder_ms: each(computing - encoder),
        spectrogram_ms: spectrogram.as_secs_f64() * 1000.0,
        uploaded_bytes: (after.uploaded_bytes - before.uploaded_bytes) / workload.windows,
        downloaded_bytes: (after.downloaded_bytes - before.downloaded_bytes) / workload.windows,
        step_operations: engine.step_operations(),
    })
}

/// Takes in at most one batch between steps, as a worker does. Returns the encoder's time, and how many
/// windows ended by themselves.
fn run(
    engine: &mut dyn Engine,
    device: &Device,
    window: &Arc<Window>,
    workload: Workload,
) -> Result<(Duration, usize)> {
    let mut waiting = 0..workload.windows as WindowId;
    let mut running = VecDeque::new();
    let mut encoder = Duration::ZERO;
    let mut ended_early = 0;
    let mut step = 0;
    while !waiting.is_empty() || !running.is_empty() {
        let room = engine.info().batch_size.min(engine.info().rows - running.len());
        let batch: Vec<_> = waiting.by_ref().take(room).map(|id| (id, window.clone())).collect();
        let before = device.usage().computing;
        engine.start(&batch)?;
        encoder += device.usage().computing - before;
        running.extend(batch.iter().map(|(id, _)| (*id, step + workload.steps)));
        for (id, outcome) in engine.step(StepScope::All) {
            outcome?;
            running.retain(|(other, _)| *other != id);
            ended_early += 1;
        }
        step += 1;
        let due = running.partition_point(|(_, last_step)| *last_step <= step);
        running.drain(..due).for_each(|(id, _)| engine.cancel(id));
    }
    Ok((encoder, ended_early))
}
