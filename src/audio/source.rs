//! A file's bytes, in memory or on disk.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use symphonia::core::io::MediaSource;

#[derive(Clone)]
pub enum Source {
    Bytes(Bytes),
    File(Arc<File>),
}

impl Source {
    pub fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(file) => file.metadata().map_or(0, |about| about.len()),
        }
    }

    /// Up to `count` bytes from `at`.
    pub fn bytes(&self, at: u64, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count.min(1 << 20));
        Reader { source: self.clone(), at }.take(count as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn reader(&self) -> Reader {
        Reader { source: self.clone(), at: 0 }
    }
}

pub struct Reader {
    source: Source,
    at: u64,
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = match &self.source {
            Source::Bytes(bytes) => bytes.get(self.at as usize..).unwrap_or_default().read(out)?,
            Source::File(file) => file.read_at(out, self.at)?,
        };
        self.at += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(offset) => self.source.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.at.checked_add_signed(offset),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}

impl MediaSource for Reader {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.source.len())
    }
}
