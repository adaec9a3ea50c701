//! Audio and options, as the package hands them over.

use std::io::Cursor;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio::io::AsyncRead;
use whisperq::protocol::KnownSpeaker;
use whisperq::{Audio, Error, Options};

#[derive(FromPyObject)]
pub enum Input {
    Bytes(#[pyo3(from_py_with = copied)] Vec<u8>),
    Path(PathBuf),
}

/// The options in JSON, and each known speaker's name and audio.
#[derive(FromPyObject)]
pub struct Fields(String, Vec<(String, Input)>);

fn copied(bytes: &Bound<PyAny>) -> PyResult<Vec<u8>> {
    Ok(bytes.cast::<PyBytes>()?.as_bytes().to_vec())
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
            Self::Path(path) => Box::new(tokio::fs::File::open(path).await?),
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
            let bytes = match audio {
                Input::Bytes(bytes) => bytes,
                Input::Path(path) => tokio::fs::read(&path)
                    .await
                    .map_err(|error| Error::invalid(format!("{}: {error}", path.display())))?,
            };
            options.known_speakers.get_or_insert_default().push(KnownSpeaker::new(name, bytes));
        }
        Ok(options)
    }
}
