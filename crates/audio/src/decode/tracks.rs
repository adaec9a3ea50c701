//! Which of a file's audio tracks is transcribed.

use whisperq_protocol::Error;
use whisperq_protocol::language::Language;

/// The track that a request asks for.
#[derive(Clone, Copy, Default)]
pub struct Track {
    /// Among the audio tracks, from 0.
    pub number: Option<usize>,
    pub language: Option<Language>,
}

/// What a file says of one of its tracks.
#[derive(Clone, Copy, Default)]
pub struct Tags {
    pub language: Option<Language>,
    pub is_default: bool,
}

impl Track {
    /// Chooses by number, then language, then the default flag, then the first.
    pub(super) fn choose(self, tracks: &[Tags]) -> Result<usize, Error> {
        let rank = |at: &usize| {
            (self.language.is_some() && tracks[*at].language == self.language, tracks[*at].is_default)
        };
        match (self.number, tracks.len()) {
            (Some(number), count) if number >= count => Err(Error::bad_request(format!(
                "`track` is {number}, and the file has {count} audio track{}, counted from 0",
                if count == 1 { "" } else { "s" }
            ))),
            (number, count) => Ok(number.or((0..count).rev().max_by_key(rank)).unwrap_or(0)),
        }
    }

    pub(super) fn warning(self, chosen: usize, count: usize) -> Option<String> {
        (count > 1 && self.number.is_none()).then(|| {
            format!("the file has {count} audio tracks, and only track {chosen} was transcribed; `track` chooses another")
        })
    }
}
