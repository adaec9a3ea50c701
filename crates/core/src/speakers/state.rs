//! A stream's voices as bytes, for its caller to bring to the next worker.
//!
//! The first byte is the version. Each voice then has a `Record`, with its print rounded to a byte for each number.

use bytemuck::{Pod, Zeroable};
use whisperq_protocol::MAX_SPEAKERS;

use super::labels::Label;
use super::live::{MAX_UNSURE, Voices};
use super::voice::Voice;

const VERSION: u8 = 1;
const PRINT: usize = 192;
const MAX_CHANNELS: usize = 8;
const MAX_RECORDS: usize = MAX_SPEAKERS + MAX_CHANNELS * (1 + MAX_UNSURE);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    channel: u8,
    is_speaker: u8,
    /// The label's two numbers, from 1. 0 stands for none.
    known: u8,
    place: u8,
    /// What one level of `print` stands for, and then the voice's other numbers, little-endian.
    numbers: [[u8; 4]; 5],
    print: [[i8; PRINT / 6]; 6],
}

pub fn write(Voices { speakers, labels, unsure }: &Voices) -> Vec<u8> {
    let record = |(index, voice): (usize, &Voice)| {
        let label = labels.0.get(&index).copied().unwrap_or_default();
        let [known, place] =
            [label.known, label.place].map(|number| number.map_or(0, |number| (number + 1) as u8));
        let step = voice.sum.iter().fold(0.0, |peak, value| value.abs().max(peak)) / 127.0;
        let numbers = [step, voice.usual_length, voice.squares, voice.usual_squares, voice.seconds]
            .map(f32::to_le_bytes);
        let mut record = Record {
            channel: voice.channel as u8,
            is_speaker: (index < speakers.len()).into(),
            known,
            place,
            numbers,
            ..Record::zeroed()
        };
        record
            .print
            .as_flattened_mut()
            .iter_mut()
            .zip(&voice.sum)
            .for_each(|(out, value)| *out = (value / step).round() as i8);
        record
    };
    let records: Vec<Record> = speakers.iter().chain(unsure).enumerate().map(record).collect();
    [&[VERSION], bytemuck::cast_slice(&records)].concat()
}

/// `None` for bytes that `write` cannot have given, for a stream with so many `references`.
pub fn read(bytes: &[u8], references: usize) -> Option<Voices> {
    let records: &[Record] = bytemuck::try_cast_slice(bytes.strip_prefix(&[VERSION])?).ok()?;
    let mut voices = Voices::default();
    for &Record { channel, is_speaker, known, place, numbers, print } in
        Some(records).filter(|all| all.len() <= MAX_RECORDS)?
    {
        let numbers = Some(numbers.map(f32::from_le_bytes))
            .filter(|all| all.iter().all(|it| (0.0..1e12).contains(it)))?;
        let [step, usual_length, squares, usual_squares, seconds] = numbers;
        let channel = usize::from(channel);
        let sum = print.as_flattened().iter().map(|level| f32::from(*level) * step).collect();
        let heard = Voice { channel, sum, usual_length, squares, usual_squares, seconds };
        let voice = if step > 0.0 && usual_length > 0.0 { heard } else { Voice::unheard(channel) };
        let [known, place] = [known, place].map(|number| usize::from(number).checked_sub(1));
        match is_speaker {
            0 if voice.is_heard() => voices.unsure.push(voice),
            1 if known.is_none_or(|known| known < references) => {
                voices.labels.0.insert(voices.speakers.len(), Label { known, place });
                voices.speakers.push(voice);
            }
            _ => return None,
        }
    }
    Some(voices)
}
