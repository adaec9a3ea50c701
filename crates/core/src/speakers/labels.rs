//! What speakers are called: a known speaker's name, a name that the caller gave, or a letter.

use std::collections::BTreeMap;
use std::sync::Arc;

use whisperq_model::Piece;

use super::voice::Voice;
use super::{Settings, cluster};

/// A speaker this like a reference is that person. The microphone and the day differ, so it is below `cluster::SAME`.
/// Absent people would be named below it, and present ones missed above it.
const KNOWN: f32 = 0.6;
/// A reference needs this many seconds of a voice alone.
const LEAST_VOICE_S: f32 = 1.0;

/// A known speaker's voice.
#[derive(Clone)]
pub struct Reference {
    name: Arc<str>,
    voice: Voice,
}

impl Reference {
    /// Takes the main voice in the pieces. `None` if there is too little of one.
    pub fn new(name: &str, pieces: Vec<Piece>) -> Option<Self> {
        let voices = cluster::longest_first(cluster::merged(cluster::seeds(&pieces, 0).collect(), 0, KNOWN));
        let voice = voices.into_iter().next().filter(|voice| voice.seconds >= LEAST_VOICE_S)?;
        Some(Self { name: name.into(), voice })
    }
}

/// A speaker keeps its place, and then its name, once it has one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Label {
    /// An index into the references.
    pub known: Option<usize>,
    /// The place in the order of first speech, among those who were not known when they first spoke.
    pub place: Option<usize>,
}

/// By the speakers' indices.
#[derive(Default, PartialEq)]
pub struct Labels(pub BTreeMap<usize, Label>);

impl Labels {
    /// Names the speakers who match a reference, the best matches first. A name goes to one speaker of a channel at most.
    pub fn recognise(&mut self, voices: &[Voice], references: &[Reference]) {
        let pairs =
            (0..voices.len()).flat_map(|speaker| (0..references.len()).map(move |known| (speaker, known)));
        let scored = pairs
            .map(|(speaker, known)| (voices[speaker].likeness(&references[known].voice), speaker, known));
        let mut matches: Vec<_> = scored.filter(|(likeness, ..)| *likeness >= KNOWN).collect();
        matches.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, speaker, known) in matches {
            let has_name = |(other, label): (&usize, &Label)| {
                label.known.is_some_and(|theirs| references[theirs].name == references[known].name)
                    && voices[*other].channel == voices[speaker].channel
            };
            if !self.0.iter().any(has_name) {
                self.0.entry(speaker).or_default().known.get_or_insert(known);
            }
        }
    }

    /// A speaker without a label gets the next.
    pub fn of(&mut self, speaker: usize, Settings { names, references, .. }: &Settings) -> Arc<str> {
        let next = self.0.values().filter_map(|label| label.place).max().map_or(0, |last| last + 1);
        let label = self.0.entry(speaker).or_default();
        if let Some(index) = label.known {
            return references[index].name.clone();
        }
        let place = *label.place.get_or_insert(next);
        // A letter that is somebody's name is passed over.
        let is_free =
            |label: &String| !names.contains(label) && references.iter().all(|known| *known.name != **label);
        let given = names.get(place).filter(|name| !name.is_empty()).cloned();
        given.or_else(|| (0..).map(letters).filter(is_free).nth(place)).unwrap_or_default().into()
    }
}

/// A to Z, and then AA.
pub fn letters(place: usize) -> String {
    let mut text = (place / 26).checked_sub(1).map(letters).unwrap_or_default();
    text.push(char::from(b'A' + (place % 26) as u8));
    text
}
