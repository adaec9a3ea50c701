//! The decoder's keys and values. Each window has a sequence: a fixed run of rows in every cache.

use half::f16;

use crate::ggml::{Device, Error, Resident, Type, Workspace};
use crate::whisper::model::{Dims, POSITIONS};
use crate::whisper::network::Slot;

pub const AUDIO_ROOM: usize = POSITIONS.next_multiple_of(256);

pub struct Caches {
    /// By layer. A row is a position's keys and then its values.
    pub audio: Vec<Resident>,
    pub text: Vec<Resident>,
    /// A sequence's last row is always masked. Idle rows and padding are written there.
    pub text_room: usize,
    /// What attention adds to each position's scores: a row for each slot, and one for idle rows.
    pub audio_bias: Resident,
    /// Each slot's window, if it has one.
    entries: Vec<Option<Entry>>,
    /// Sequences from here on have never been used, and hold anything.
    cleared: usize,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub sequence: usize,
    pub positions: usize,
    tokens: usize,
}

/// A window, and the free sequence that it goes to.
pub type Move = (Slot, usize);

pub fn text_room(dims: &Dims) -> usize {
    (dims.context + 1).next_multiple_of(256)
}

impl Caches {
    pub fn bytes_per_window(dims: &Dims) -> usize {
        (AUDIO_ROOM + text_room(dims)) * dims.decoder_layers * 2 * dims.width * size_of::<f16>()
    }

    /// No cache reaches 2 GiB, and no step the limits of a GPU's grid: kernels index with 32 bits.
    pub fn most_windows(dims: &Dims) -> usize {
        let bytes = AUDIO_ROOM.max(text_room(dims)) * 2 * dims.width * size_of::<f16>();
        (i32::MAX as usize / bytes).min(1024) / 2 * 2
    }

    /// A step of many rows multiplies them in halves.
    pub fn sequences_for(windows: usize) -> usize {
        if windows > crate::ops::graph::FEW_ROWS { windows.next_multiple_of(2) } else { windows }
    }

    pub fn new(device: &Device, dims: &Dims, windows: usize) -> Result<Self, Error> {
        let sequences = Self::sequences_for(windows);
        let text_room = text_room(dims);
        let layers = |room: usize| -> Result<Vec<Resident>, Error> {
            (0..dims.decoder_layers)
                .map(|_| Resident::new(device, Type::F16, 2 * dims.width, room * sequences))
                .collect()
        };
        let caches = Self {
            audio: layers(AUDIO_ROOM)?,
            text: layers(text_room)?,
            text_room,
            audio_bias: Resident::new(device, Type::F32, AUDIO_ROOM, sequences + 1)?,
            entries: vec![None; sequences],
            cleared: 0,
        };
        // One key is left, because a row that is masked throughout gives NaN. Kernels skip the others.
        caches.write_bias(caches.idle_slot(), &[0.0]);
        Ok(caches)
    }

    pub fn sequences(&self) -> usize {
        self.entries.len()
    }

    pub fn idle_slot(&self) -> Slot {
        self.entries.len()
    }

    pub fn windows(&self) -> usize {
        self.entries.iter().flatten().count()
    }

    pub fn entry(&self, slot: Slot) -> Entry {
        self.entries[slot].expect("a window is encoded before it is decoded")
    }

    /// Gives a window that is about to be encoded the first free sequence.
    pub fn admit(&mut self, slot: Slot, bias: &[f32]) {
        self.release(slot);
        let sequence = self.free().next().expect("there is a sequence for each slot");
        self.clear_below(sequence + 1);
        self.entries[slot] = Some(Entry { sequence, positions: bias.len(), tokens: 0 });
        self.write_bias(slot, bias);
    }

    pub fn release(&mut self, slot: Slot) {
        self.entries[slot] = None;
    }

    /// A mask does not hide NaN from the sequence's next window, so a step that gave any clears it.
    pub fn record_step(&mut self, slot: Slot, tokens: usize, is_finite: bool) {
        let entry = Entry { tokens, ..self.entry(slot) };
        self.entries[slot] = Some(entry);
        if !is_finite {
            self.clear(entry.sequence);
        }
    }

    pub fn clear_below(&mut self, sequences: usize) {
        (self.cleared..sequences).for_each(|sequence| self.clear(sequence));
        self.cleared = self.cleared.max(sequences);
    }

    /// The moves that bring all windows into the first `sequences`, which must be enough for them.
    pub fn moves_below(&self, sequences: usize) -> Vec<Move> {
        let beyond = |slot: &Slot| self.entries[*slot].is_some_and(|entry| entry.sequence >= sequences);
        (0..self.entries.len()).filter(beyond).zip(self.free()).collect()
    }

    /// Copies on the device. The windows have moved only after `record_moves`.
    pub fn copy(&self, moves: &[Move], workspace: &mut Workspace) -> Result<(), Error> {
        let (program, ()) = workspace.build(8 * (moves.len() + 1) * self.audio.len(), |graph| {
            for (slot, to) in moves {
                let Entry { sequence: from, positions, tokens } = self.entry(*slot);
                let parts = [(&self.audio, AUDIO_ROOM, positions), (&self.text, self.text_room, tokens)];
                for (layers, room, length) in parts.into_iter().filter(|(.., length)| *length > 0) {
                    for cache in layers {
                        let rows = |sequence: usize| {
                            graph.resident(cache).rows(sequence * room..sequence * room + length)
                        };
                        graph.compute(rows(*to).copy_from(rows(from)));
                    }
                }
            }
        })?;
        program.run().map(drop)
    }

    pub fn record_moves(&mut self, moves: &[Move]) {
        for (slot, sequence) in moves.iter().copied() {
            self.entries[slot] = Some(Entry { sequence, ..self.entry(slot) });
        }
    }

    fn free(&self) -> impl Iterator<Item = usize> + use<> {
        let mut is_free = vec![true; self.entries.len()];
        self.entries.iter().flatten().for_each(|entry| is_free[entry.sequence] = false);
        (0..is_free.len()).filter(move |sequence| is_free[*sequence])
    }

    fn write_bias(&self, slot: Slot, bias: &[f32]) {
        let mut row = [f32::NEG_INFINITY; AUDIO_ROOM];
        row[..bias.len()].copy_from_slice(bias);
        self.audio_bias.write(slot, &row);
    }

    fn clear(&self, sequence: usize) {
        for (layers, room) in [(&self.audio, AUDIO_ROOM), (&self.text, self.text_room)] {
            layers.iter().for_each(|cache| cache.clear(sequence * room..(sequence + 1) * room));
        }
    }
}
