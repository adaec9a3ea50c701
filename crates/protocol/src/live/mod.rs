//! Live audio on the wire.

mod event;
mod format;
mod read;
mod state;

pub use event::{LiveEvent, LiveEventKind, Opened, Utterance};
pub use format::Format;
pub use read::{Frame, Open, SILENCE_MS};
pub use state::SpeakerState;

/// The seconds of audio that a caller may send past the latest event's `offset`. That is more than can be
/// unsettled: a window, what is read beyond it, and its lead.
#[doc(hidden)]
pub const MAX_AHEAD_S: f64 = 60.0;
