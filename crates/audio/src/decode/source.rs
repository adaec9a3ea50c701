//! A file's bytes, or a part of them, in memory or on disk.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use symphonia::core::io::MediaSource;

const PAGE: usize = 64 << 10;

#[derive(Clone)]
pub enum Source {
    Bytes(Bytes),
    File(Arc<File>, Range<u64>),
    /// A repaired header, and the rest.
    Joined(Arc<(Source, Source)>),
}

impl From<File> for Source {
    fn from(file: File) -> Self {
        let length = file.metadata().map_or(0, |about| about.len());
        Self::File(file.into(), 0..length)
    }
}

impl Source {
    pub fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
            Self::Joined(both) => both.0.len() + both.1.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether both are the same part of the same open file.
    pub(super) fn is_same_file(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(file, range), Self::File(other, part)) => Arc::ptr_eq(file, other) && range == part,
            (Self::Joined(both), Self::Joined(other)) => {
                let is_same = |a: &Self, b: &Self| {
                    matches!((a, b), (Self::Bytes(a), Self::Bytes(b)) if a == b) || a.is_same_file(b)
                };
                is_same(&both.0, &other.0) && is_same(&both.1, &other.1)
            }
            _ => false,
        }
    }

    /// As much of `range` as there is.
    pub(super) fn part(&self, range: Range<u64>) -> Self {
        let end = range.end.min(self.len());
        let start = range.start.min(end);
        match self {
            Self::Bytes(bytes) => Self::Bytes(bytes.slice(start as usize..end as usize)),
            Self::File(file, whole) => Self::File(file.clone(), whole.start + start..whole.start + end),
            Self::Joined(both) => {
                let later = |at: u64| at.saturating_sub(both.0.len());
                both.0.part(start..end).then(both.1.part(later(start)..later(end)))
            }
        }
    }

    pub(super) fn then(self, rest: Self) -> Self {
        Self::Joined((self, rest).into())
    }

    /// The same source with the four bytes at `at` replaced.
    pub(super) fn patched(&self, at: u64, bytes: [u8; 4]) -> Self {
        self.part(0..at).then(Self::Bytes(bytes.to_vec().into())).then(self.part(at + 4..u64::MAX))
    }

    fn read_at(&self, out: &mut [u8], at: u64) -> io::Result<usize> {
        let wanted = self.len().saturating_sub(at).min(out.len() as u64) as usize;
        match self {
            _ if wanted == 0 => Ok(0),
            Self::Bytes(bytes) => (&bytes[at as usize..]).read(out),
            Self::File(file, range) => file.read_at(&mut out[..wanted], range.start + at),
            Self::Joined(both) => match at.checked_sub(both.0.len()) {
                None => both.0.read_at(out, at),
                Some(at) => both.1.read_at(out, at),
            },
        }
    }

    pub(super) fn reader(&self) -> Reader {
        Reader { source: self.clone(), at: 0 }
    }

    pub(super) fn view(&self) -> View {
        View { source: self.clone(), start: 0, page: Vec::new() }
    }
}

/// A buffered window on a source, for walking it by small reads.
pub struct View {
    source: Source,
    start: u64,
    page: Vec<u8>,
}

impl View {
    pub fn len(&self) -> u64 {
        self.source.len()
    }

    /// Up to `count` bytes; fewer at the end of the file.
    pub fn at(&mut self, at: u64, count: usize) -> &[u8] {
        let wanted = self.len().saturating_sub(at).min(count as u64);
        if wanted == 0 {
            return &[];
        }
        if at < self.start || at + wanted > self.start + self.page.len() as u64 {
            self.start = at;
            self.page.clear();
            let mut rest = self.source.part(at..at + count.max(PAGE) as u64).reader();
            // A temporary file that cannot be read looks cut off.
            let _ = rest.read_to_end(&mut self.page);
        }
        let rest = &self.page[(at - self.start) as usize..];
        &rest[..count.min(rest.len())]
    }

    /// Where `pattern` next occurs, at or after `from`.
    pub fn find(&mut self, pattern: &[u8], from: u64) -> Option<u64> {
        let finder = memchr::memmem::Finder::new(pattern);
        (from..self.len())
            .step_by(PAGE / 8)
            .find_map(|at| Some(at + finder.find(self.at(at, PAGE / 8 + pattern.len()))? as u64))
    }
}

pub struct Reader {
    source: Source,
    at: u64,
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read_at(out, self.at)?;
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

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
