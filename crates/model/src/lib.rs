//! What sessions and engines share, whatever the model's family.
//!
//! A [`Window`] of audio goes into an [`Engine`], and a [`Hypothesis`] comes out. A [`SpeechModel`] says
//! what a model can do and what a window costs. A [`VoiceEngine`] finds the voices in audio.

#![doc(hidden)]

mod engine;
mod features;
mod hypothesis;
mod model;
mod tokens;
mod voices;
mod window;

pub use engine::{Engine, EngineInfo, Fault, Finished, StepScope};
pub use features::{FeatureExtractor, HOP, Spectrogram};
pub use hypothesis::{DecodeStats, Hypothesis, Segment, Token};
pub use model::{Capabilities, ModelRef, SpeechModel, Translation};
pub use tokens::{KeywordSearch, Keywords, ModelIndex, TokenId, Tokens};
pub use voices::{LocalVoice, Piece, VoiceEngine};
pub use window::{DecoderOptions, Fallback, FallbackPolicy, Window, WindowId};
