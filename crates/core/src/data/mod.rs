//! The plain data between a session's stages: `Buffer`, `VoiceActivity`, `Span`, `Pass`, and `Phrase`s in an `Event`.

mod audio;
mod phrase;
mod span;

pub use audio::{Buffer, ECHO_LEAD, Evidence, FRAMES_PER_SECOND, MIN_WORD_FRAMES, VoiceActivity};
pub use phrase::{Event, OtherLanguage, Parts, Phrase, Word, is_spoken, is_unspaced};
pub use span::{Pass, Span};
