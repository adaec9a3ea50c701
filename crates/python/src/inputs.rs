//! Audio and options, as the package hands them over.

use std::fs::File;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio::io::{AsyncRead, AsyncReadExt};
use whisperq::protocol::KnownSpeaker;
use whisperq::{Audio, Error, Options};

#[derive(FromPyObject)]
pub enum Input {
    Bytes(#[pyo3(from_py_with = copied)] Vec<u8>),
    Path(PathBuf),
}

/// A file that the caller may delete or replace while it is transcribed. Writing to it is noticed.
pub struct HeldFile {
    file: File,
    version: (u64, SystemTime),
}

/// The options in JSON, and each known speaker's name and audio.
#[derive(FromPyObject)]
pub struct Fields(String, Vec<(String, Input)>);

fn copied(bytes: &Bound<PyAny>) -> PyResult<Vec<u8>> {
    Ok(bytes.cast::<PyBytes>()?.as_bytes().to_vec())
}

fn version(file: &File) -> io::Result<(u64, SystemTime)> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl HeldFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { version: version(&file)?, file })
    }

    pub fn file(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub fn check(&self) -> Result<(), Error> {
        let message = "the file was written to while it was transcribed; give each recording a file of its own, or its bytes";
        if version(&self.file)? == self.version { Ok(()) } else { Err(Error::invalid(message)) }
    }
}

impl Input {
    pub fn into_audio(self) -> Audio {
        match self {
            Self::Bytes(bytes) => bytes.into(),
            Self::Path(path) => path.into(),
        }
    }

    pub async fn into_reader(self) -> Result<Box<dyn AsyncRead + Send + Unpin>, Error> {
        Ok(match self {
            Self::Bytes(bytes) => Box::new(Cursor::new(bytes)),
            Self::Path(path) => {
                let opened = tokio::fs::File::open(&path).await;
                Box::new(opened.map_err(|error| Error::invalid(format!("{}: {error}", path.display())))?)
            }
        })
    }
}

impl Fields {
    pub async fn into_options(self) -> Result<Options, Error> {
        let mut given = Options::default();
        given.parameters = Some(serde_json::from_str(&self.0).map_err(Error::invalid)?);
        let (mut options, _) = given.checked(&Options::default())?;
        // A value such as "auto" is read as none, and must still go over the settings' default.
        options.parameters = given.parameters;
        for (name, audio) in self.1 {
            let mut bytes = Vec::new();
            audio.into_reader().await?.read_to_end(&mut bytes).await?;
            options.known_speakers.get_or_insert_default().push(KnownSpeaker::new(name, bytes));
        }
        Ok(options)
    }
}
