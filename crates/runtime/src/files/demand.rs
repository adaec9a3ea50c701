//! What a request will cost in the engine and in memory, once its recordings have been measured.

use whisperq_audio::Recording;
use whisperq_core::schedule::Demand;
use whisperq_core::session;
use whisperq_protocol::{samples, seconds};

use super::reader;
use super::timeout::Timeout;
use crate::pipeline::Pipeline;

/// About what the voice prints of a second take, which are held until their recording ends.
const PRINT_BYTES_PER_SECOND: usize = 700;

/// The memory for those of a request's recordings that are read at the same time. A larger recording is read alone.
pub fn reading_budget(pipeline: &Pipeline) -> usize {
    pipeline.runner.queue_bytes() / 8
}

pub fn estimate(
    pipeline: &Pipeline,
    recordings: &[&Recording],
    session: &session::Settings,
    timeout: Timeout,
) -> Demand {
    // Second opinions are few, and are left out.
    let first = &session.routes.all[0].template;
    let cost = |recording: &&Recording| {
        let windows = (recording.duration() / seconds(session.cutting.window)).ceil().max(1.0);
        recording.channels()
            * windows as usize
            * pipeline.runner.cost(first, samples(recording.duration() / windows))
    };
    let each = || recordings.iter().map(|recording| reading_bytes(recording, session));
    let reading = each().sum::<usize>().min(each().fold(reading_budget(pipeline), usize::max));
    let audio_s = audio_seconds(recordings);
    let info = &pipeline.runner.engines()[first.model];
    let waiting = samples(audio_s).min(session.ahead * info.model.capabilities().max_window_samples);
    // The samples of a short recording move into its window, and are held only once.
    let beyond = (samples(audio_s) * size_of::<f32>()).saturating_sub(reading);
    let diarized = if session.finds_voices { audio_s } else { 0.0 };
    Demand {
        cost: recordings.iter().map(cost).sum::<usize>() + pipeline.runner.voices_cost(samples(diarized)),
        bytes: reading
            + diarized as usize * PRINT_BYTES_PER_SECOND
            + beyond.min(waiting * size_of::<f32>())
            + info.mel.as_ref().map_or(0, |mel| mel.bytes(waiting)),
        deadline: timeout.deadline(Some(audio_s)),
    }
}

/// Each channel that is transcribed counts.
pub fn audio_seconds(recordings: &[&Recording]) -> f64 {
    recordings.iter().map(|recording| recording.duration() * recording.channels() as f64).sum()
}

/// What a recording holds while it is read, besides its windows that wait for the engine.
pub fn reading_bytes(recording: &Recording, session: &session::Settings) -> usize {
    let length = samples(recording.duration());
    reader::working_bytes(recording, session.held_samples(length, 1))
        + session.held_samples(length, recording.channels()) * size_of::<f32>()
}
