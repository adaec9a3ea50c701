//! The forms in which a program gives audio to a `Transcriber`.

use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWriteExt};
use whisperq_api::Error;
use whisperq_audio::{Sound, Source};
use whisperq_protocol::request::{Pcm, PcmEncoding};

/// A recording, in any format that a worker takes. It converts from a path, an open file, or a file's bytes.
///
/// A file is read where it lies, from its start, and is never held in memory whole.
pub struct Audio(Kind);

enum Kind {
    Path(PathBuf),
    File(std::fs::File),
    Bytes(Bytes),
    Samples(Pcm),
}

impl Audio {
    /// Samples in -1..1. Several channels are interleaved.
    pub fn from_samples(samples: &[f32], sampling_rate: u32, channels: u16) -> Self {
        let bytes = samples.iter().flat_map(|sample| sample.to_le_bytes()).collect();
        let rate = sampling_rate as usize;
        Self(Kind::Samples(Pcm { bytes, encoding: PcmEncoding::F32Le, rate, channels: channels.into() }))
    }

    /// Copies all that `reader` gives to a temporary file, since decoders seek.
    pub async fn from_reader(mut reader: impl AsyncRead + Unpin) -> io::Result<Self> {
        let mut copy = tokio::fs::File::from_std(tempfile::tempfile()?);
        tokio::io::copy(&mut reader, &mut copy).await?;
        copy.flush().await?;
        Ok(copy.into_std().await.into())
    }

    /// Checks samples, and copies what cannot be read twice, such as a pipe. A regular file is not opened yet, so that
    /// any number can wait.
    pub(crate) async fn prepare(self) -> Result<Self, Error> {
        let pipe = match self.0 {
            Kind::Path(path) if !tokio::fs::metadata(&path).await?.is_file() => {
                tokio::fs::File::open(path).await?
            }
            Kind::File(file) if !file.metadata()?.is_file() => file.into(),
            Kind::Samples(Pcm { bytes, encoding, rate, channels })
                if rate == 0 || channels == 0 || !bytes.len().is_multiple_of(encoding.width() * channels) =>
            {
                let wrong =
                    "samples need a sampling rate and a channel or more, and the same number in each channel";
                return Err(Error::invalid(wrong));
            }
            ready => return Ok(Self(ready)),
        };
        Ok(Self::from_reader(pipe).await?)
    }

    pub(crate) fn open(&self) -> io::Result<Sound> {
        Ok(match &self.0 {
            Kind::Path(path) => Sound::File(std::fs::File::open(path)?.into()),
            Kind::File(file) => Sound::File(file.try_clone()?.into()),
            Kind::Bytes(bytes) => Sound::File(Source::Bytes(bytes.clone())),
            Kind::Samples(pcm) => Sound::Raw(pcm.clone()),
        })
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for Audio {
    fn from(path: &P) -> Self {
        Self(Kind::Path(path.as_ref().into()))
    }
}

impl From<PathBuf> for Audio {
    fn from(path: PathBuf) -> Self {
        Self(Kind::Path(path))
    }
}

impl From<std::fs::File> for Audio {
    fn from(file: std::fs::File) -> Self {
        Self(Kind::File(file))
    }
}

impl From<Vec<u8>> for Audio {
    fn from(file: Vec<u8>) -> Self {
        Self(Kind::Bytes(file.into()))
    }
}

impl std::fmt::Debug for Audio {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Audio").finish_non_exhaustive()
    }
}
