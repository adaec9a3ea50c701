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
    pub async fn from_reader(reader: impl AsyncRead + Unpin) -> io::Result<Self> {
        Ok(spool(reader).await?.into())
    }

    pub(crate) async fn open(self) -> Result<Sound, Error> {
        let file = match self.0 {
            Kind::Path(path) => tokio::fs::File::open(path).await?,
            Kind::File(file) => file.into(),
            Kind::Bytes(bytes) => return Ok(Sound::File(Source::Bytes(bytes))),
            Kind::Samples(pcm) => {
                let frame_bytes = pcm.encoding.width() * pcm.channels;
                let is_whole = pcm.rate > 0 && frame_bytes > 0 && pcm.bytes.len().is_multiple_of(frame_bytes);
                let wrong =
                    "samples need a sampling rate and a channel or more, and the same number in each channel";
                return if is_whole { Ok(Sound::Raw(pcm)) } else { Err(Error::invalid(wrong)) };
            }
        };
        let can_seek = file.metadata().await?.is_file();
        let file = if can_seek { file.into_std().await } else { spool(file).await? };
        Ok(Sound::File(file.into()))
    }
}

async fn spool(mut reader: impl AsyncRead + Unpin) -> io::Result<std::fs::File> {
    let mut copy = tokio::fs::File::from_std(tempfile::tempfile()?);
    tokio::io::copy(&mut reader, &mut copy).await?;
    copy.flush().await?;
    Ok(copy.into_std().await)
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
