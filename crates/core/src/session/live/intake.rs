//! Puts a caller's frames in order, and keeps them within its window.

use std::collections::{BTreeSet, VecDeque};

use whisperq_protocol::Error;
use whisperq_protocol::live::{Format, Frame};

const MAX_COMMITS: usize = 1000;
const MAX_WARNINGS: usize = 10;

/// Offsets count bytes from the start of the stream.
pub struct Intake {
    format: Format,
    max_ahead: u64,
    /// The latest offset that the caller has been told is settled.
    pub settled: u64,
    /// The offset of the first byte in `pending`.
    taken: u64,
    pending: VecDeque<u8>,
    commits: BTreeSet<u64>,
    ended: bool,
    pub warnings: Vec<String>,
}

/// What a stream does next. Audio is in whole frames.
#[derive(Debug, PartialEq)]
pub enum Piece {
    Audio(Vec<u8>),
    Commit(u64),
    End,
}

impl Intake {
    pub fn new(format: Format, offset: u64, max_ahead: u64) -> Self {
        let (pending, commits, warnings) = Default::default();
        Self { format, max_ahead, settled: offset, taken: offset, pending, commits, ended: false, warnings }
    }

    pub fn received(&self) -> u64 {
        self.taken + self.pending.len() as u64
    }

    pub fn add(&mut self, Frame { offset, pcm, commit, end }: Frame) -> Result<(), Error> {
        if self.ended {
            return Ok(());
        }
        let mut position = offset.unwrap_or(self.received());
        if let Some(pcm) = pcm {
            self.add_audio(position, &pcm)?;
            position += pcm.len() as u64;
        }
        if commit {
            if self.commits.len() == MAX_COMMITS {
                return Err(Error::too_large(format!("over {MAX_COMMITS} commits are waiting")));
            }
            self.commits.insert(position - position % self.format.frame_bytes());
        }
        self.ended = end;
        Ok(())
    }

    fn add_audio(&mut self, offset: u64, pcm: &[u8]) -> Result<(), Error> {
        let received = self.received();
        let end = offset + pcm.len() as u64;
        if end > self.settled + self.max_ahead {
            return Err(Error::too_large(format!(
                "the audio reaches {end}, which is more than max_ahead_bytes ({}) past the latest event's offset, {}",
                self.max_ahead, self.settled
            )));
        }
        if offset > received {
            self.pending.resize((offset - self.taken) as usize, self.format.silence());
            let [from, to] = [received, offset].map(|offset| self.format.seconds(offset));
            self.warnings.push(format!(
                "the audio from {from:.2} s to {to:.2} s never came, and was taken for silence"
            ));
            self.warnings.truncate(MAX_WARNINGS);
        }
        self.pending.extend(pcm.iter().skip(received.saturating_sub(offset) as usize));
        Ok(())
    }

    /// Audio comes in pieces of `min` to `max` bytes, or fewer before a commit or the end.
    pub fn take(&mut self, min: u64, max: u64) -> Option<Piece> {
        let commit = self.commits.first().copied().filter(|commit| *commit <= self.received());
        let available = commit.unwrap_or(self.received()).saturating_sub(self.taken).min(max);
        let count = available - available % self.format.frame_bytes();
        if count > 0 && (count >= min || commit.is_some() || self.ended) {
            self.taken += count;
            return Some(Piece::Audio(self.pending.drain(..count as usize).collect()));
        }
        match commit {
            Some(_) => self.commits.pop_first().map(Piece::Commit),
            None => self.ended.then_some(Piece::End),
        }
    }
}

#[cfg(test)]
mod tests {
    use whisperq_protocol::SampleEncoding;

    use super::*;

    const STEREO: Format = Format { encoding: SampleEncoding::S16Le, rate: 8000, channels: 2 };

    fn audio(offset: usize, pcm: &[u8]) -> Frame {
        Frame { offset: Some(offset as u64), pcm: Some(pcm.to_vec().into()), ..Frame::default() }
    }

    #[test]
    fn frames_of_any_size_that_overlap_give_each_byte_once_and_commits_fall_in_place() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let all: Vec<u8> = (0..2000).map(|_| random.u8(..)).collect();
            let mut intake = Intake::new(STEREO, 0, 2000);
            let mut got = Vec::new();
            let mut sent = 0usize;
            let mut commits = Vec::new();
            let commit = random.u64(..500) * 4;
            intake.add(Frame { offset: Some(commit + 1), commit: true, ..Frame::default() }).unwrap();
            loop {
                let from = sent.saturating_sub(random.usize(..20));
                let to = all.len().min(from + random.usize(..90));
                sent = sent.max(to);
                intake.add(Frame { end: sent == all.len(), ..audio(from, &all[from..to]) }).unwrap();
                match intake.take(40, 200) {
                    Some(Piece::Audio(bytes)) if bytes.len() % 4 == 0 => got.extend(bytes),
                    Some(Piece::Commit(at)) => commits.push((at, got.len() as u64)),
                    Some(_) => break,
                    None => {}
                }
            }
            assert!(got == all && commits == [(commit, commit)] && intake.warnings.is_empty(), "seed {seed}");
        }
    }

    #[test]
    fn a_gap_is_silence_and_audio_past_the_window_is_refused() {
        let mut intake = Intake::new(Format { encoding: SampleEncoding::MuLaw, ..STEREO }, 10, 8);
        intake.add(audio(14, &[1, 2])).unwrap();
        assert_eq!(
            (intake.take(1, 99), intake.warnings.len()),
            (Some(Piece::Audio(vec![0xff, 0xff, 0xff, 0xff, 1, 2])), 1)
        );
        assert!(intake.add(audio(16, &[0; 4])).unwrap_err().message.contains("max_ahead_bytes"));
        intake.settled = 12;
        assert!(intake.add(audio(16, &[0; 4])).is_ok());
    }
}
