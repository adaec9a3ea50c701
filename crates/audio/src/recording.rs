//! A sound's way to samples at 16 kHz, in two stages that can run on different threads.

use whisperq_protocol::{Error, SAMPLE_RATE, seconds};

use crate::decode::limits::{Limits, NO_AUDIO, Unopened, bad_audio, check_length};
use crate::decode::{Block, Blocks, Ffmpeg, Sound, Track};
use crate::mix::{self, Mixer};
use crate::resample::Channels;

/// A `Stretch` ends once it has this many seconds or bytes. Handing shorter ones from thread to thread takes a tenth of
/// the time that decoding them does.
const STRETCH_S: usize = 8;
const STRETCH_BYTES: usize = 2 << 20;

pub struct Recording {
    pub decoder: Decoder,
    pub converter: Converter,
}

pub struct Decoder {
    blocks: Blocks,
    /// What did not fit the last stretch.
    rest: Option<Block>,
}

/// Decoded blocks of one rate and number of channels. A change of those builds a resampler, so a stretch of many would take
/// long to convert.
pub struct Stretch {
    blocks: Vec<Block>,
    pub is_last: bool,
}

/// Resamples and mixes.
pub struct Converter {
    resampled: Channels,
    /// `None` if the channels stay apart.
    mixer: Option<Mixer>,
    limits: Limits,
    samples: usize,
}

impl Recording {
    pub fn open(
        sound: &Sound,
        track: Track,
        split: bool,
        limits: &Limits,
        ffmpeg: Option<&Ffmpeg>,
    ) -> Result<Self, Unopened> {
        let decoder = Decoder { blocks: Blocks::open(sound, track, limits, ffmpeg)?, rest: None };
        let mixer = (!split).then(Mixer::default);
        let converter =
            Converter { resampled: Channels::default(), mixer, limits: limits.clone(), samples: 0 };
        Ok(Self { decoder, converter })
    }

    /// In seconds, as well as it can be known without decoding.
    pub fn duration(&self) -> f64 {
        self.decoder.blocks.duration
    }

    /// How many channels the converter gives at first.
    pub fn channels(&self) -> usize {
        if self.converter.mixer.is_none() { self.decoder.blocks.channels } else { 1 }
    }

    /// About the most memory held while reading: the resampler's filter and buffers, the mixer's, and so many stretches
    /// before the converter and after it. The caller counts the first `held` samples of each channel itself.
    pub fn working_bytes(&self, decoded: usize, converted: usize, held: usize) -> usize {
        const FILTER_BYTES: usize = 256 << 10;
        const BUFFERED: usize = 8 << 10;
        let channels = self.decoder.blocks.channels;
        let length = whisperq_protocol::samples(self.duration());
        let is_mixed = self.converter.mixer.is_some() && channels > 1;
        let mixed = if is_mixed { mix::MAX_HELD.min(2 * length) } else { 0 };
        let later = length.saturating_sub(held);
        let converted = self.channels() * later.min(converted * STRETCH_S * SAMPLE_RATE);
        let decoded = (decoded * STRETCH_BYTES).min(later * channels * size_of::<f32>());
        FILTER_BYTES + decoded + (channels * (mixed + BUFFERED) + converted) * size_of::<f32>()
    }

    /// The samples of a recording whose channels are mixed. Reading stops soon after `max_s`.
    pub fn samples_up_to(mut self, max_s: f64) -> Result<Vec<f32>, Error> {
        let mut samples = Vec::new();
        loop {
            let stretch = self.decoder.read(|| true)?;
            let is_last = stretch.is_last;
            samples.extend(self.converter.convert(stretch)?.into_iter().flatten().flatten());
            if is_last || seconds(samples.len()) > max_s {
                return Ok(samples);
            }
        }
    }

    /// Frees the decoder until the first read, for a recording that has to wait.
    pub fn set_aside(&mut self) {
        self.decoder.blocks.close();
    }
}

impl Decoder {
    /// Decodes at least one block, and goes on while `has_time`.
    pub fn read(&mut self, has_time: impl Fn() -> bool) -> Result<Stretch, Error> {
        let format = |block: &Block| (block.rate, block.channels.len());
        let mut blocks: Vec<Block> = Vec::new();
        let mut frames = 0;
        let mut bytes = 0;
        while let Some(mut block) =
            self.rest.take().map_or_else(|| self.blocks.next(), |rest| Ok(Some(rest)))?
        {
            if blocks.first().is_some_and(|first| format(first) != format(&block)) {
                self.rest = Some(block);
                return Ok(Stretch { blocks, is_last: false });
            }
            let room = STRETCH_S * block.rate - frames;
            if block.frames() > room {
                let channels = block.channels.iter_mut().map(|samples| samples.split_off(room));
                self.rest = Some(Block::new(block.rate, channels.collect()));
            }
            let is_full = block.frames() == room;
            frames += block.frames();
            bytes += block.channels.len() * (size_of::<Vec<f32>>() + block.frames() * size_of::<f32>());
            blocks.push(block);
            if is_full || bytes >= STRETCH_BYTES || !has_time() {
                return Ok(Stretch { blocks, is_last: false });
            }
        }
        Ok(Stretch { blocks, is_last: true })
    }

    /// Complete after the last stretch.
    pub fn into_warnings(self) -> Vec<String> {
        self.blocks.warnings
    }
}

impl Converter {
    /// `None` ends the audio. The result has the next pieces, which may be none.
    fn push(&mut self, block: Option<Block>) -> Result<Vec<Vec<Vec<f32>>>, Error> {
        let ended = block.is_none();
        let channels = self.resampled.push(block);
        let mut pieces = match &mut self.mixer {
            Some(mixer) => mixer.push(channels, ended).into_iter().map(|mono| vec![mono]).collect(),
            None => vec![channels],
        };
        pieces.retain(|piece| !piece.iter().all(Vec::is_empty));
        self.samples += pieces.iter().map(|piece| piece[0].len()).sum::<usize>();

        let duration = seconds(self.samples);
        check_length(duration, &self.limits)?;
        if ended && self.samples == 0 {
            return Err(bad_audio(NO_AUDIO));
        }
        let minimum = self.limits.min_audio.as_secs_f64();
        if ended && duration < minimum {
            return Err(bad_audio(format!(
                "the audio is {duration:.2} s long, and limits.min_audio_seconds is {minimum}"
            )));
        }
        Ok(pieces)
    }

    /// The next pieces of audio, each with its channels.
    pub fn convert(&mut self, Stretch { blocks, is_last }: Stretch) -> Result<Vec<Vec<Vec<f32>>>, Error> {
        let mut pieces = Vec::new();
        for block in blocks.into_iter().map(Some).chain(is_last.then_some(None)) {
            pieces.extend(self.push(block)?);
        }
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode::Source;

    fn wav(rate: u32, frames: u32) -> Vec<u8> {
        let numbers =
            |numbers: &[u32]| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
        let format = numbers(&[16, 0x0001_0001, rate, 2 * rate, 0x0010_0002]);
        let sizes = [36 + 2 * frames, 2 * frames].map(u32::to_le_bytes);
        [&b"RIFF"[..], &sizes[0], b"WAVEfmt ", &format, b"data", &sizes[1], &vec![1; 2 * frames as usize]]
            .concat()
    }

    #[test]
    fn a_stretch_has_one_rate_and_a_few_seconds() {
        let file = [wav(1000, 17_000), wav(8000, 800), wav(1000, 500)].concat();
        let sound = Sound::File(Source::Bytes(file.into()));
        let opened = Recording::open(&sound, Track::default(), false, &Limits::GENEROUS, None);
        let mut decoder = opened.map_err(Unopened::into_error).unwrap().decoder;
        let stretches = [(); 5].map(|()| {
            let Stretch { blocks, is_last } = decoder.read(|| true).unwrap();
            (blocks.iter().map(Block::frames).sum::<usize>(), is_last)
        });
        assert_eq!(stretches, [(8000, false), (8000, false), (1000, false), (800, false), (500, true)]);
    }
}
