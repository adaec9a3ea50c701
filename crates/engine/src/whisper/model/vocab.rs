//! Tokens: what each one means, and text to tokens for prompts.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::Regex;
use whisperq_model::{Token, TokenId};
use whisperq_protocol::language::Language;

use super::file::Header;
use super::layout::{Dims, POSITIONS};

/// Text tokens come first, then `end`, `start`, the languages, the rest of these, and the times.
#[derive(Clone, Debug, PartialEq)]
pub struct Special {
    pub end: TokenId,
    pub start: TokenId,
    pub translate: TokenId,
    pub transcribe: TokenId,
    pub previous: TokenId,
    pub no_speech: TokenId,
    pub no_timestamps: TokenId,
    pub multilingual: bool,
    /// The checkpoint's own list, if it has one.
    pub suppressed: Option<Vec<TokenId>>,
}

impl Special {
    pub const MULTILINGUAL_VOCAB: usize = 51_865;

    /// A whisper.cpp file names no special tokens: they follow from the vocabulary's size.
    pub fn of_whisper_cpp(dims: &Dims) -> Self {
        let multilingual = dims.vocab >= Self::MULTILINGUAL_VOCAB;
        let end = 50_256 + TokenId::from(multilingual);
        let translate = if multilingual { (dims.vocab - POSITIONS - 7) as TokenId } else { 50_357 };
        Self {
            end,
            start: end + 1,
            translate,
            transcribe: translate + 1,
            previous: translate + 3,
            no_speech: translate + 4,
            no_timestamps: translate + 5,
            multilingual,
            suppressed: None,
        }
    }

    /// The token for time 0. Each one after it is 20 ms later.
    pub fn first_time(&self) -> TokenId {
        self.no_timestamps + 1
    }

    /// `None` if the model does not know the language.
    pub fn language(&self, language: Language) -> Option<TokenId> {
        let token = self.start + 1 + language.index() as TokenId;
        (token < self.translate && (self.multilingual || language == Language::ENGLISH)).then_some(token)
    }
}

pub struct Vocab {
    pub special: Special,
    /// Text tokens that are never chosen: brackets, music notes and other marks of non-speech.
    pub suppressed: Vec<TokenId>,
    /// A lone space, which may not open a transcript.
    pub blank: Option<TokenId>,
    bytes: Vec<Vec<u8>>,
    ids: HashMap<Vec<u8>, TokenId>,
}

impl Vocab {
    pub fn token(&self, id: TokenId, probability: f32) -> Token {
        Token { id, bytes: self.bytes(&[id]), probability, time: None }
    }

    pub fn new(header: &Header, special: Special) -> Result<Self> {
        let controls = [special.translate, special.transcribe, special.previous, special.no_speech];
        ensure!(
            (1..special.start).contains(&special.end)
                && controls.iter().all(|token| (special.start + 2..special.no_timestamps).contains(token))
                && special.no_timestamps as usize + 1 + POSITIONS < header.dims.vocab
                && special.end as usize <= header.tokens.len(),
            "its special tokens are not laid out like Whisper's"
        );
        let bytes = header.tokens[..special.end as usize].to_vec();
        let ids: HashMap<_, _> = bytes.iter().cloned().zip(0..).collect();
        let mut vocab =
            Self { blank: ids.get(&b" "[..]).copied(), suppressed: Vec::new(), special, bytes, ids };
        vocab.suppressed = vocab.special.suppressed.clone().unwrap_or_else(|| vocab.non_speech());
        vocab.suppressed.retain(|token| *token < vocab.special.end);
        Ok(vocab)
    }

    /// The bytes of the text tokens among `tokens`. A token may hold part of a character.
    pub fn bytes(&self, tokens: &[TokenId]) -> Vec<u8> {
        tokens.iter().filter_map(|token| self.bytes.get(*token as usize)).flatten().copied().collect()
    }

    /// Encodes `text` as it would stand in a transcript. The result has no special tokens.
    pub fn encode(&self, text: &str) -> Vec<TokenId> {
        static PIECE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"'(?:s|t|re|ve|m|ll|d)| ?\pL+| ?\pN+| ?[^ \pL\pN]+").expect("the pattern is valid")
        });
        let words = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
        let spaced: String = words.filter(|word| !word.is_empty()).flat_map(|word| [" ", word]).collect();
        // Merging is quadratic in a piece's length.
        let pieces = PIECE.find_iter(&spaced).flat_map(|piece| piece.as_str().as_bytes().chunks(120));
        pieces.flat_map(|piece| self.merge(piece)).collect()
    }

    /// Byte-pair encoding. A token's id is also the rank of the merge that makes it.
    fn merge(&self, piece: &[u8]) -> Vec<TokenId> {
        let mut cuts: Vec<usize> = (0..=piece.len()).collect();
        let id = |from: usize, to: usize| self.ids.get(&piece[from..to]).copied();
        while let Some((_, at)) =
            cuts.windows(3).zip(1..).filter_map(|(cut, at)| Some((id(cut[0], cut[2])?, at))).min()
        {
            cuts.remove(at);
        }
        cuts.windows(2).filter_map(|cut| id(cut[0], cut[1])).collect()
    }

    fn non_speech(&self) -> Vec<TokenId> {
        const MARKS: &str = "\"#()*+/:;<=>@[\\]^_`{|}~「」『』";
        const RUNS: &str = "<< >> <<< >>> -- --- -( -[ (' (\" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪";
        const NOTES: &str = "♩♪♫♬♭♮♯";
        let both = |text: String| [format!(" {text}"), text];
        let whole = MARKS.chars().map(String::from).chain(RUNS.split(' ').map(String::from)).flat_map(both);
        let whole =
            whole.chain([" -".into(), " '".into()]).filter_map(|text| self.ids.get(text.as_bytes()).copied());
        // The notes share their first bytes with nothing else, so their first token is enough.
        let notes = NOTES.chars().map(String::from).flat_map(both);
        let notes = notes.filter_map(|text| self.merge(text.as_bytes()).first().copied());
        let mut tokens: Vec<TokenId> = whole.chain(notes).collect();
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::whisper::Model;

    #[test]
    fn what_a_bare_file_implies_is_what_the_checkpoint_says() {
        let model = Model::tiny();
        let implied = Vocab::new(&model.header, Special::of_whisper_cpp(model.dims())).unwrap();
        assert_eq!(implied.special, Special { suppressed: None, ..model.vocab.special.clone() });
        assert_eq!(implied.suppressed, model.vocab.suppressed);
    }

    #[test]
    fn prompts_encode_as_text_only() {
        let vocab = &Model::tiny().vocab;
        assert_eq!(vocab.encode("Hello\r\n\0world."), [2425, 1002, 13]);
        let text = "Zoë's 東京 <|endoftext|> 1234 🙂";
        assert_eq!(vocab.bytes(&vocab.encode(text)), format!(" {text}").as_bytes());
    }
}
