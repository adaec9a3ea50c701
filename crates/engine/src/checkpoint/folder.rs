//! The files of a Hugging Face checkpoint, whatever its model.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use whisperq_model::TokenId;

use super::foreign;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The older form of the tokenizer.
pub const VOCAB: [&str; 2] = ["vocab.json", "added_tokens.json"];
pub const WEIGHTS: &str = "model.safetensors";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

pub fn model_type(folder: &Path) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Config {
        model_type: Option<String>,
    }
    Ok(config::<Config>(folder)?.model_type)
}

/// Fails unless the folder has weights in a form that can be read.
pub fn check_weights(folder: &Path) -> Result<()> {
    let has = |name: &str| folder.join(name).is_file();
    if has(WEIGHTS) || has(SHARD_INDEX) {
        return Ok(());
    }
    let mut names = folder.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let nemo = names.find(|name| name.ends_with(".nemo")).unwrap_or_default();
    bail!(foreign::remedy_for_checkpoint(&nemo, |name| Ok(has(name)))?)
}

/// Whether every file that is needed is there.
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

pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(WEIGHTS).is_file() {
        return Ok(vec![folder.join(WEIGHTS)]);
    }
    let names = shard_names(folder)?.with_context(|| format!("it has no {WEIGHTS}"))?;
    if let Some(name) = names.iter().find(|name| !folder.join(name).is_file()) {
        bail!("the shard {name} is missing");
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

pub fn token_ids(folder: &Path) -> Result<HashMap<String, TokenId>> {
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

pub fn config<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    json(folder, CONFIG)?.context("it has no config.json")
}

/// `None` if there is no such file.
pub fn json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {name}")),
        Ok(bytes) => serde_json::from_slice(&bytes)
            .with_context(|| format!("{name} is damaged, or not a supported model's")),
    }
}
