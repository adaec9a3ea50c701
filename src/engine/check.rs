//! The start-up check on a GPU: does the batched engine hear what whisper.cpp hears?
//!
//! ggml aborts on errors, so the check runs in a child process.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::batched::Batched;
use super::load::hear_all;
use super::whispercpp::WhisperCpp;
use super::{Engine, Window};
use crate::ggml::Device;
use crate::model::Model;
use crate::settings::Settings;

const AGREED: &str = "agreed";
/// Rounding may change a word. A fault in the graph changes most of them.
const LEAST_SHARE_THE_SAME: f64 = 0.9;

/// Remembered for this build, model and device.
pub(super) fn verdict(model: &Model, device: &Device, settings: &Settings) -> Result<(), String> {
    let program = std::env::current_exe().map_err(|error| format!("cannot find this program: {error}"))?;
    let stamp = |path: &PathBuf| path.metadata().map(|about| (about.len(), about.modified().ok())).ok();
    let key = format!(
        "{:?}",
        (stamp(&program), stamp(&model.file.path), device.description(), settings.engine.fold_padding)
    );
    let folder = settings.model.cache_dir.join("checks");
    let path = folder.join(format!("{:.32x}", Sha256::digest(key)));
    let remembered = std::fs::read_to_string(&path).ok().filter(|verdict| !verdict.is_empty());
    let verdict = match remembered {
        Some(verdict) => verdict,
        None => {
            tracing::info!("comparing the two engines on this device");
            let verdict = ask_child(program, settings)?;
            if let Err(error) = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, &verdict))
            {
                tracing::warn!(%error, "cannot remember the check's verdict");
            }
            verdict
        }
    };
    if verdict == AGREED {
        Ok(())
    } else {
        Err(format!("{verdict} (delete {} to check again)", path.display()))
    }
}

/// An error is no verdict, and is not remembered.
fn ask_child(program: PathBuf, settings: &Settings) -> Result<String, String> {
    let fold = settings.engine.fold_padding.map_or("auto".to_owned(), |fold| fold.to_string());
    let mut child = Command::new(program);
    child.arg("check-engines").stdin(Stdio::null());
    // Without the parent's settings file, its variables may not make sense.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"WHISPERQ_"))
    {
        child.env_remove(name);
    }
    for (key, value) in [
        ("model.name", &settings.model.name),
        ("model.revision", &settings.model.revision),
        ("model.cache_dir", &settings.model.cache_dir.display().to_string()),
        ("engine.threads", &settings.engine.threads.to_string()),
        ("engine.fold_padding", &fold),
    ] {
        child.arg(format!("--set={key}={value}"));
    }
    let output = child.output().map_err(|error| format!("cannot start the check: {error}"))?;
    if output.status.success() {
        return Ok(AGREED.to_owned());
    }
    if matches!(output.status.signal(), Some(libc::SIGINT | libc::SIGTERM | libc::SIGKILL)) {
        return Err("the check was interrupted".to_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    Ok(format!("{}: {}", output.status, errors.lines().last().unwrap_or_default()))
}

/// The child's work: a batch of mixed lengths, cut from `speech`, through both engines.
pub fn compare_engines(model: Arc<Model>, speech: &[f32], settings: &Settings) -> Result<()> {
    let cut = |share: f64| Window::plain(speech[..(speech.len() as f64 * share) as usize].to_vec());
    let windows = [cut(1.0), cut(0.2), Window { timestamps: true, align: true, ..cut(1.0) }, cut(0.76)];
    let device = Device::open(settings.engine.gpu, settings.engine.threads)?;
    let mut settings = settings.clone();
    (settings.batch.max_size, settings.batch.max_inflight) = (windows.len(), 1);
    let words = |engine: &mut dyn Engine| -> Result<Vec<String>> {
        let segments = hear_all(engine, &windows)?.into_iter().flat_map(|heard| heard.segments);
        let text = String::from_utf8_lossy(&segments.flat_map(|segment| segment.text()).collect::<Vec<_>>())
            .to_lowercase();
        Ok(text
            .split(|letter: char| !letter.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .map(str::to_owned)
            .collect())
    };
    let reference = words(&mut WhisperCpp::load(model.clone(), &device, &settings)?)?;
    let batched = words(&mut Batched::load(model, device, &settings)?)?;
    let differing = strsim::generic_levenshtein(&reference, &batched);
    let same = 1.0 - differing as f64 / reference.len() as f64;
    ensure!(same >= LEAST_SHARE_THE_SAME, "the engines differ in {differing} of {} words", reference.len());
    println!("The engines agree: {differing} of {} words differ.", reference.len());
    Ok(())
}
