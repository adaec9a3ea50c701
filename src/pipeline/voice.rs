//! The voice detector that new sessions get.

use std::sync::{Arc, OnceLock};

use whisperq_audio::silero::Silero;
use whisperq_core::session::Detection;

/// Without the model, the detector that needs none is used.
pub enum VoiceDetector {
    /// The settings want no model.
    Off,
    /// It is empty until the model has been downloaded.
    Silero(Arc<OnceLock<Arc<Silero>>>),
}

impl VoiceDetector {
    pub fn loaded(model: Silero) -> Self {
        Self::Silero(Arc::new(Arc::new(model).into()))
    }

    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Silero(model) if model.get().is_none())
    }

    pub fn detection(&self) -> Detection {
        match self {
            Self::Off => Detection::Signal,
            Self::Silero(model) => model.get().cloned().map_or(Detection::Signal, Detection::Silero),
        }
    }
}
