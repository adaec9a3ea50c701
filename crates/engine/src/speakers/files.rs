//! Where the two models' files come from.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use whisperq_hub::{Host, Pinned};

const SEGMENTATION: Pinned = Pinned {
    // The makers' own repository is behind a form. This copy has the same checksum.
    host: Host::HuggingFace,
    path: "csukuangfj/pyannote-models/resolve/main/segmentation-3.0/pytorch_model.bin",
    sha256: "da85c29829d4002daedd676e012936488234d9255e65e86dfab9bec6b1729298",
    size: 5_905_440,
};
const EMBEDDING: Pinned = Pinned {
    host: Host::ModelScope,
    path: "models/iic/speech_campplus_sv_zh_en_16k-common_advanced/resolve/v1.0.0/campplus_cn_en_common.pt",
    sha256: "92f29b94e6948786a26778c9e302525d185bb08c8b9f5252ed98776902840199",
    size: 28_044_640,
};

/// The files' contents.
pub struct SpeakerFiles {
    pub(super) segmentation: Vec<u8>,
    pub(super) embedding: Vec<u8>,
}

impl SpeakerFiles {
    /// Downloads those that `folder` lacks.
    pub fn download(folder: &Path) -> Result<()> {
        [SEGMENTATION, EMBEDDING].iter().try_for_each(|file| file.fetch(folder))
    }

    /// Only the pinned weights are taken, since the rules for telling voices apart hold for no others.
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |file: Pinned| {
            let path = folder.join(file.name());
            // Far larger models have a file of the same name.
            let mut bytes = Vec::new();
            let read =
                File::open(&path).and_then(|opened| opened.take(file.size + 1).read_to_end(&mut bytes));
            read.with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                format!("{:x}", Sha256::digest(&bytes)) == file.sha256,
                "{} is damaged or another model: its SHA-256 must be {}",
                path.display(),
                file.sha256
            );
            Ok(bytes)
        };
        Ok(Self { segmentation: read(SEGMENTATION)?, embedding: read(EMBEDDING)? })
    }
}
