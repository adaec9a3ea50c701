//! What a request asks for, checked against what the model can do.

use whisperq_engine::{SpeechModel, Translation, Window};
use whisperq_protocol::language::{Language, Script};
use whisperq_protocol::{Error, Options, Task, samples};

use super::{Cutting, Detection};
use crate::quality::Ladder;

#[derive(Clone)]
pub struct Settings {
    /// Every window's settings, without samples.
    pub template: Window,
    pub cutting: Cutting,
    /// Each stretch of speech is transcribed in its own language.
    pub mixed: bool,
    pub script: Option<Script>,
    /// How many spans may wait for the engine at once.
    pub ahead: usize,
}

impl Settings {
    /// What the model can do only in part is named in `warnings`.
    pub fn new(
        options: &Options,
        model: &dyn SpeechModel,
        detection: Detection,
        ahead: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (can, name, task) = (model.capabilities(), model.name(), options.task.unwrap_or_default());
        let mut prompt = model.tokenize(options.prompt.as_deref().unwrap_or_default());
        let room = can.max_prompt_tokens;
        if prompt.len() > room {
            warnings
                .push(format!("the prompt has {} tokens, and only the last {room} were used", prompt.len()));
            prompt.drain(..prompt.len() - room);
        }
        match (task, can.translation) {
            (Task::Translate, Translation::Unsupported(why)) => {
                return Err(Error::bad_request(format!("`task` is translate, but the model {name} {why}")));
            }
            (Task::Translate, Translation::Untrained(why)) => {
                warnings.push(format!("`task` is translate, but {name} {why}"))
            }
            _ => {}
        }
        // The turns of a call are put in order by the times of their words.
        let align = options.word_timestamps == Some(true) || options.subtitles.is_some() || options.splits();
        let template = Window {
            languages: candidates(options, model)?,
            task,
            prompt,
            temperature: options.temperature.unwrap_or_default() as f32,
            fallback: Some(&Ladder),
            timestamps: options.return_timestamps == Some(true) || align,
            align,
            ..Window::plain(Vec::new())
        };
        let cutting = Cutting {
            window: options.chunk_length_s.map_or(usize::MAX, samples).min(can.max_window_samples),
            pause: None,
            split: options.splits(),
            detection,
            overlap: task == Task::Transcribe,
        };
        Ok(Self { template, cutting, mixed: options.mixes_languages(), script: options.script(), ahead })
    }
}

/// The languages to choose among, as `Window` takes them.
fn candidates(options: &Options, model: &dyn SpeechModel) -> Result<Vec<Language>, Error> {
    let (asked, can) = (options.possible_languages(), model.capabilities());
    let known = can.languages.iter().copied().filter(|language| asked.is_empty() || asked.contains(language));
    let known: Vec<Language> = known.take(if can.detects_language { usize::MAX } else { 1 }).collect();
    match asked.first() {
        Some(language) if known.is_empty() => Err(Error::bad_request(format!(
            "the model {} does not know the language {:?}",
            model.name(),
            language.code()
        ))),
        _ => Ok(known),
    }
}
