//! One model's text for a range, measured for comparing it with another's.

use std::ops::Range;

use whisperq_model::Token;

use super::rate;
use crate::data::{Evidence, Pass, Span};

/// The sneezes and cries in `noise/` stay below this confidence.
const ACRONYM: f32 = 0.78;

pub struct Candidate {
    /// The text of the passes that are kept, or of all if none is.
    pub text: String,
    pub is_kept: bool,
    /// The geometric mean of the probabilities of the tokens of words. Punctuation is a guess even in clear speech.
    pub confidence: f32,
    /// 0 from a model that does not tell.
    pub no_speech: f32,
    pub voice_s: f64,
    pub evidence: Evidence,
    pub sentences: Vec<Sentence>,
}

pub struct Sentence {
    pub text: String,
    pub confidence: f32,
    /// 0 without the times of tokens.
    pub seconds: f64,
}

impl Candidate {
    pub fn new(span: &Span, range: &Range<usize>, passes: &[Pass]) -> Self {
        let is_kept = passes.iter().any(|pass| pass.kept);
        let counted = || passes.iter().filter(|pass| pass.kept == is_kept).map(|pass| &pass.hypothesis);
        let segments = || counted().flat_map(|hypothesis| &hypothesis.segments);
        let is_stop = |token: &Token| matches!(token.bytes.last(), Some(b'.' | b'?' | b'!'));
        let whole = Sentence::new(&segments().flat_map(|segment| segment.tokens.clone()).collect::<Vec<_>>());
        let sentences = segments().flat_map(|segment| segment.tokens.split_inclusive(is_stop));
        Self {
            text: whole.text,
            is_kept,
            confidence: whole.confidence,
            no_speech: counted().filter_map(|hypothesis| hypothesis.no_speech_prob).fold(0.0, f32::max),
            voice_s: span.voice_in(range.clone()),
            evidence: span.evidence,
            sentences: sentences.map(Sentence::new).collect(),
        }
    }

    /// The words in lower case, without punctuation.
    pub fn words(&self) -> Vec<String> {
        let words = self.text.split(|letter: char| !letter.is_alphanumeric() && letter != '\'');
        words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
    }

    /// Whether the text has too few words for the voice to be speech.
    pub fn is_sparse(&self) -> bool {
        (self.words().len() as f64) < rate::INVENTED * self.voice_s
    }

    /// Parakeet writes "Mm-hmm" for music as readily as for an answer.
    pub fn is_hum(&self) -> bool {
        !self.text.is_empty() && self.words().concat().chars().all(|letter| matches!(letter, 'm' | 'h'))
    }

    /// The models spell a sneeze or a scream in capitals, and are less sure of that than of an acronym. No acronym has
    /// one letter four times in a row.
    pub fn is_shouted(&self) -> bool {
        let capitals = self.text.chars().filter(|letter| letter.is_uppercase()).count();
        let is_drawn_out =
            self.text.as_bytes().windows(4).any(|run| run[0].is_ascii_uppercase() && run == [run[0]; 4]);
        capitals > 2 && !self.text.contains(char::is_lowercase) && (self.confidence < ACRONYM || is_drawn_out)
    }
}

impl Sentence {
    fn new(tokens: &[Token]) -> Self {
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.bytes.iter().copied()).collect();
        let is_word =
            |token: &&Token| token.bytes.iter().any(|byte| !byte.is_ascii() || byte.is_ascii_alphanumeric());
        let logprobs: Vec<f32> = tokens.iter().filter(is_word).map(|token| token.probability.ln()).collect();
        let mean = logprobs.iter().sum::<f32>() / logprobs.len() as f32;
        let seconds = || Some(tokens.last()?.time.as_ref()?.end - tokens.first()?.time.as_ref()?.start);
        Self {
            text: String::from_utf8_lossy(&bytes).into_owned(),
            confidence: if logprobs.is_empty() { 0.0 } else { mean.exp() },
            seconds: seconds().unwrap_or(0.0),
        }
    }
}
