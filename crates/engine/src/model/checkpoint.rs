//! Reads the description of a Hugging Face checkpoint: sizes, tokens and where its weights are.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::alignment::Head;
use super::foreign;
use super::layout::{Dims, POSITIONS};
use super::vocab::{Special, TokenId};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The older form of the tokenizer.
pub const VOCAB: [&str; 2] = ["vocab.json", "added_tokens.json"];
pub const WEIGHTS: &str = "model.safetensors";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    pub folder: PathBuf,
    pub dims: Dims,
    /// The bytes of each text token.
    pub tokens: Vec<Vec<u8>>,
    pub special: Special,
    pub alignment_heads: Vec<Head>,
    pub weights: Vec<PathBuf>,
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
    pub fn open(folder: &Path) -> Result<Self> {
        Self::read(folder).with_context(|| format!("the checkpoint {} cannot be used", folder.display()))
    }

    fn read(folder: &Path) -> Result<Self> {
        let has = |name: &str| folder.join(name).is_file();
        if !has(WEIGHTS) && !has(SHARD_INDEX) {
            bail!(foreign::remedy_for_checkpoint(|name| Ok(has(name)))?);
        }
        let config: Config = json(folder, CONFIG)?.context("it has no config.json")?;
        let dims = config.dims()?;
        let generation: Generation = json(folder, GENERATION_CONFIG)?.unwrap_or_default();
        let ids = token_ids(folder)?;
        let id = |name: &str| {
            ids.get(&format!("<|{name}|>"))
                .copied()
                .with_context(|| format!("its tokenizer has no <|{name}|>"))
        };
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
        Ok(Self {
            folder: folder.to_owned(),
            dims,
            tokens,
            special,
            alignment_heads,
            weights: weight_files(folder)?,
        })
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

/// Whether every file that `open` needs is there.
pub fn is_complete(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    has(CONFIG) && (has(TOKENIZER) || VOCAB.into_iter().all(has)) && weight_files(folder).is_ok()
}

pub fn shard_names(folder: &Path) -> Result<Option<BTreeSet<String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let Some(index) = json::<Index>(folder, SHARD_INDEX)? else { return Ok(None) };
    let names: BTreeSet<String> = index.weight_map.into_values().collect();
    for name in &names {
        ensure!(
            Path::new(name).file_name() == Some(name.as_ref()),
            "{SHARD_INDEX} names {name:?}, outside its folder"
        );
    }
    Ok(Some(names))
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(WEIGHTS).is_file() {
        return Ok(vec![folder.join(WEIGHTS)]);
    }
    let names = shard_names(folder)?.with_context(|| format!("it has no {WEIGHTS}"))?;
    if let Some(name) = names.iter().find(|name| !folder.join(name).is_file()) {
        bail!("the shard {name} is missing");
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

fn token_ids(folder: &Path) -> Result<HashMap<String, TokenId>> {
    #[derive(Deserialize)]
    struct Tokenizer {
        model: Merges,
        added_tokens: Vec<Added>,
    }
    #[derive(Deserialize)]
    struct Merges {
        vocab: HashMap<String, TokenId>,
    }
    #[derive(Deserialize)]
    struct Added {
        id: TokenId,
        content: String,
    }
    if let Some(Tokenizer { mut model, added_tokens }) = json(folder, TOKENIZER)? {
        model.vocab.extend(added_tokens.into_iter().map(|token| (token.content, token.id)));
        return Ok(model.vocab);
    }
    let mut ids = HashMap::new();
    for name in VOCAB {
        let part: Option<HashMap<String, TokenId>> = json(folder, name)?;
        ids.extend(part.with_context(|| {
            format!("it has no {TOKENIZER} and no {name}; copy the base model's {TOKENIZER} into it")
        })?);
    }
    Ok(ids)
}

/// Undoes the tokenizer's spelling: a printable byte stands for itself, and the others are
/// numbered in order from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ ..256 => Some(code as u8),
        code => (0..=32).chain(127..=160).chain([173]).nth(code as usize - 256),
    }
}

fn json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {name}")),
        Ok(bytes) => serde_json::from_slice(&bytes)
            .with_context(|| format!("{name} is damaged or not a Whisper model's")),
    }
}
