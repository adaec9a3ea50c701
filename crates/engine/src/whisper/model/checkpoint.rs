//! Reads the description of a Whisper checkpoint: sizes, tokens and where its weights are.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::alignment::Head;
use super::layout::{Dims, POSITIONS};
use super::vocab::Special;
use crate::checkpoint::folder::{GENERATION_CONFIG, config, json, token_ids};

pub struct Checkpoint {
    pub dims: Dims,
    /// The bytes of each text token.
    pub tokens: Vec<Vec<u8>>,
    pub special: Special,
    pub alignment_heads: Vec<Head>,
}

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    num_mel_bins: usize,
    d_model: usize,
    encoder_layers: usize,
    decoder_layers: usize,
    encoder_attention_heads: usize,
    decoder_attention_heads: usize,
    max_source_positions: usize,
    max_target_positions: usize,
    activation_function: Option<String>,
    suppress_tokens: Option<Vec<i64>>,
}

#[derive(Default, Deserialize)]
struct Generation {
    is_multilingual: Option<bool>,
    alignment_heads: Option<Vec<Head>>,
    suppress_tokens: Option<Vec<i64>>,
}

impl Checkpoint {
    pub fn read(folder: &Path) -> Result<Self> {
        let config: Config = config(folder)?;
        let dims = config.dims()?;
        let generation: Generation = json(folder, GENERATION_CONFIG)?.unwrap_or_default();
        let ids = token_ids(folder)?;
        let get =
            |token: String| ids.get(&token).copied().with_context(|| format!("its tokenizer has no {token}"));
        let id = |name: &str| get(format!("<|{name}|>"));
        let suppressed = generation.suppress_tokens.or(config.suppress_tokens);
        let special = Special {
            end: id("endoftext")?,
            start: id("startoftranscript")?,
            translate: id("translate")?,
            transcribe: id("transcribe")?,
            previous: id("startofprev")?,
            no_speech: id("nospeech").or_else(|_| id("nocaptions"))?,
            no_timestamps: id("notimestamps")?,
            multilingual: generation.is_multilingual.unwrap_or(dims.vocab >= Special::MULTILINGUAL_VOCAB),
            suppressed: suppressed.map(|ids| ids.into_iter().filter_map(|id| id.try_into().ok()).collect()),
        };
        ensure!((special.end as usize) < dims.vocab, "its tokenizer is larger than its vocab_size");
        let mut tokens = vec![Vec::new(); special.end as usize];
        for (spelling, id) in &ids {
            if let Some(token) = tokens.get_mut(*id as usize) {
                *token = spelling.chars().filter_map(byte_of).collect();
            }
        }
        let alignment_heads = generation.alignment_heads.unwrap_or_default();
        Ok(Self { dims, tokens, special, alignment_heads })
    }
}

impl Config {
    fn dims(&self) -> Result<Dims> {
        let dims = Dims {
            vocab: self.vocab_size,
            mels: self.num_mel_bins,
            width: self.d_model,
            heads: self.encoder_attention_heads,
            encoder_layers: self.encoder_layers,
            decoder_layers: self.decoder_layers,
            context: self.max_target_positions,
        };
        dims.check()?;
        ensure!(self.max_source_positions == POSITIONS, "max_source_positions must be {POSITIONS}");
        ensure!(
            self.decoder_attention_heads == dims.heads,
            "its encoder and decoder must have as many heads"
        );
        ensure!(
            self.activation_function.as_deref().is_none_or(|name| name.starts_with("gelu")),
            "activation_function must be gelu"
        );
        Ok(dims)
    }
}

/// Undoes the tokenizer's spelling: a printable byte stands for itself, and the others are
/// numbered in order from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ ..256 => Some(code as u8),
        code => (0..=32).chain(127..=160).chain([173]).nth(code as usize - 256),
    }
}
