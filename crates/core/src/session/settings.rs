//! What a request asks for, checked against what the models can do.

use std::sync::Arc;

use whisperq_model::{DecoderOptions, SpeechModel, Window};
use whisperq_protocol::{Error, Options, Task, samples};

use crate::cut::{Cutting, LOOKAHEAD};
use crate::plan::{MAX_HELD_SAMPLES, Routes};
use crate::quality::Ladder;
use crate::style::Style;
use crate::voice::Detection;

#[derive(Clone)]
pub struct Settings {
    pub routes: Routes,
    pub detection: Detection,
    pub cutting: Cutting,
    /// Each stretch of speech is transcribed in its own language.
    pub mixed: bool,
    pub style: Style,
    /// Each span also goes to the speaker models.
    pub finds_voices: bool,
    /// How many spans may wait for the engine at once.
    pub ahead: usize,
}

impl Settings {
    /// `models` are the worker's, and at least one. What they can do only in part is named in `warnings`, or
    /// in a route's own if it is not yet known which will run.
    pub fn new(
        options: &Options,
        models: &[Arc<dyn SpeechModel>],
        detection: Detection,
        ahead: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        // The turns of a call are put in order by the times of their words, which speakers and paragraphs need too.
        let finds_voices = options.speaker_count(options.splits()).is_some();
        let is_timed = [options.word_timestamps, options.paragraphs].contains(&Some(true));
        let align = is_timed || finds_voices || options.subtitles.is_some() || options.splits();
        let template = Window {
            task: options.task.unwrap_or_default(),
            decoder: DecoderOptions {
                temperature: options.temperature.unwrap_or_default() as f32,
                timestamps: options.return_timestamps == Some(true) || align,
                ..DecoderOptions::default()
            },
            fallback: Some(&Ladder),
            align,
            ..Window::plain(Vec::new())
        };
        let longest = models.iter().map(|model| model.capabilities().max_window_samples);
        let cutting = Cutting {
            window: longest.fold(options.chunk_length_s.map_or(usize::MAX, samples), usize::min),
            split: options.splits(),
            overlap: template.task == Task::Transcribe,
        };
        let routes = Routes::new(options, models, &template, warnings)?;
        Ok(Self {
            routes,
            detection,
            cutting,
            mixed: options.mixes_languages(),
            style: Style::new(options),
            finds_voices,
            ahead,
        })
    }

    /// About the most that a session holds of a recording, besides the spans that wait for the engine.
    pub fn held_samples(&self, length: usize, channels: usize) -> usize {
        let uncut = length.min(self.cutting.window + LOOKAHEAD) * channels;
        let voting = if self.routes.given.is_none() { MAX_HELD_SAMPLES } else { 0 };
        // Each channel also keeps the sum of the others, to find their echo.
        (uncut + voting).min(length * channels) + if channels > 1 { uncut } else { 0 }
    }
}
