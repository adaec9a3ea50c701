//! The types of options that are more than a number, a string or a list.

/// What to do with the speech.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// Write it down in its own language.
    #[default]
    Transcribe,
    /// Write it down in English.
    Translate,
}

/// Which work goes first. The lesser does.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// Before all other work.
    High,
    /// After high and before low.
    #[default]
    Normal,
    /// In the background, and in at most three quarters of the queue.
    Low,
}

/// What to do with several channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Channels {
    /// Transcribe them as one.
    #[default]
    Mix,
    /// Transcribe each apart, and merge them by time.
    Split,
}

/// A format for subtitles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subtitles {
    /// SubRip.
    Srt,
    /// WebVTT.
    Vtt,
}

/// The most that one cue of subtitles may hold.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(default))]
#[non_exhaustive]
pub struct SubtitleOptions {
    /// In a line. A Chinese, Japanese or Korean character takes two.
    pub max_columns: usize,
    /// In a cue.
    pub max_lines: usize,
    /// On the screen.
    pub max_seconds: f64,
}

impl Default for SubtitleOptions {
    fn default() -> Self {
        Self { max_columns: 42, max_lines: 2, max_seconds: 7.0 }
    }
}
