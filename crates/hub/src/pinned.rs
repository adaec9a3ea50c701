//! Single files that are known by their checksums, and so can come from any host.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::environment::{is_on, variable};
use crate::remote::{RemoteFile, Repository, hub_endpoint};
use crate::{blob, lock};

#[derive(Clone, Copy)]
pub enum Host {
    HuggingFace,
    ModelScope,
}

pub struct Pinned {
    pub host: Host,
    pub path: &'static str,
    pub sha256: &'static str,
    pub size: u64,
}

impl Pinned {
    pub fn name(&self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Downloads the file into `folder`, unless it is there. No token is sent.
    pub fn fetch(&self, folder: &Path) -> Result<()> {
        let name = self.name();
        let target = folder.join(name);
        if target.is_file() {
            return Ok(());
        }
        ensure!(
            !is_on("HF_HUB_OFFLINE"),
            "{name} is not in {} and HF_HUB_OFFLINE is set; run `whisperq model pull --speakers` with a network first",
            folder.display()
        );
        let endpoint = match self.host {
            Host::HuggingFace => hub_endpoint(),
            Host::ModelScope => {
                variable("MODELSCOPE_ENDPOINT").unwrap_or_else(|| "https://modelscope.cn".into())
            }
        };
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let _lock = lock::acquire(&folder.join(format!("{name}.lock")))?;
        if target.is_file() {
            return Ok(());
        }
        let repository = Repository::public(&endpoint, self.path)?;
        let remote = RemoteFile {
            url: repository.url(self.path)?,
            commit: String::new(),
            etag: self.sha256.into(),
            size: Some(self.size),
        };
        blob::download(&repository, &remote, name, &target)
            .with_context(|| format!("cannot download {name} from {}", repository.host()))
    }
}
