//! Which files of a checkpoint to download.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use whisperq_hub::{Download, Freshness, fetch_snapshot, is_id};

use super::folder::{self, CONFIG, GENERATION_CONFIG, SHARD_INDEX, TOKENIZER, VOCAB, WEIGHTS};
use super::foreign;
use crate::common::ModelSettings;

/// Returns the checkpoint's folder. `check_config` can refuse a download before its weights are fetched.
pub fn find(
    ModelSettings { name, revision, .. }: &ModelSettings,
    freshness: Freshness,
    check_config: impl Fn(&Path) -> Result<()>,
) -> Result<PathBuf> {
    if Path::new(name).is_dir() {
        return Ok(name.into());
    }
    ensure!(
        is_id(name),
        "the model's name is {name:?}, which is no file, no folder and no Hugging Face id such as \"openai/whisper-small\""
    );
    fetch_snapshot(name, revision, freshness, folder::is_complete, |download| {
        check_repository(download, name)?;
        let snapshot = download.get(CONFIG)?.with_context(|| format!("it has no {CONFIG}"))?;
        check_config(&snapshot)?;
        let mut get = |name: &str| download.get(name).map(|folder| folder.is_some());
        get(GENERATION_CONFIG)?;
        ensure!(get(TOKENIZER)? || (get(VOCAB[0])? && get(VOCAB[1])?), "it has no {TOKENIZER}");
        // The weights come last, so a folder that has them is complete.
        if !get(WEIGHTS)? {
            get(SHARD_INDEX)?;
            for shard in folder::shard_names(&snapshot)?.unwrap_or_default() {
                ensure!(get(&shard)?, "the shard {shard} is missing");
            }
        }
        Ok(snapshot)
    })
}

/// Fails with a remedy unless the repository has weights as safetensors.
fn check_repository(download: &Download, id: &str) -> Result<()> {
    let has = |name: &str| download.has(name);
    // NeMo names an archive after its repository.
    let nemo = format!("{}.nemo", id.rsplit('/').next().unwrap_or(id));
    let has_config = has(CONFIG)?;
    let exists = has_config || has(&nemo)? || has(".gitattributes")? || has("README.md")?;
    ensure!(exists, "there is no such model or revision, and no folder of that name");
    if has(WEIGHTS)? || (has_config && has(SHARD_INDEX)?) {
        return Ok(());
    }
    bail!(foreign::remedy_for_checkpoint(&nemo, has)?)
}
