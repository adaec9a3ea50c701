//! The encoder's graph. Every window is padded to one length, and the padding is masked.

use super::ops::{self, Stock};
use super::{AUDIO_ROOM, Net};
use crate::engine::batched::features::Features;
use crate::engine::batched::forward::{self, Encoding};
use crate::engine::batched::{Slot, weights};
use crate::ggml::{Context, Error, Program, Scratch, Tensor, Type};

struct Pass<'a> {
    net: &'a Net,
    context: Context,
    windows: usize,
    length: usize,
    frames: Tensor,
    taps: Tensor,
    places: Tensor,
    mask: Tensor,
    /// Each position's row in the caches.
    destinations: Tensor,
    effects: Vec<Tensor>,
}

pub fn run(net: &Net, windows: &[(Slot, Features)], scratch: Scratch) -> Result<Scratch, Error> {
    let dims = net.model.dims();
    let length = net.round(windows.iter().map(|(_, features)| features.len()).max().unwrap_or(1));
    let rows = length * windows.len();
    let frames = windows.iter().map(|(_, features)| &features.frames[..]).collect::<Vec<_>>().concat();
    let zero_row = frames.len() / (3 * dims.mels);

    let mut taps = vec![zero_row as i32; 3 * rows];
    let mut places = vec![0.0; rows * dims.width];
    let mut bias = vec![f32::NEG_INFINITY; AUDIO_ROOM * windows.len()];
    let mut first_frame = 0;
    for (index, (_, features)) in windows.iter().enumerate() {
        for (out, tap) in taps[3 * index * length..].iter_mut().zip(features.taps.iter().flatten()) {
            *out = tap.map_or(zero_row, |row| first_frame + row) as i32;
        }
        weights::embed_places(&net.model, &features.places, &mut places[index * length * dims.width..]);
        bias[index * AUDIO_ROOM..][..features.len()].copy_from_slice(&features.bias);
        first_frame += features.frames.len() / (3 * dims.mels);
    }
    let slots: Vec<i32> = windows.iter().map(|(slot, _)| *slot as i32).collect();
    let destinations: Vec<i32> =
        slots.iter().flat_map(|slot| (slot * AUDIO_ROOM as i32..).take(length)).collect();

    let context = net.context();
    let bias_input = context.input(Type::F32, &[AUDIO_ROOM, windows.len()]);
    let slots_input = context.input(Type::I32, &[windows.len()]);
    let mut pass = Pass {
        net,
        windows: windows.len(),
        length,
        frames: context.input(Type::F32, &[3 * dims.mels, zero_row]),
        taps: context.input(Type::I32, &[3 * rows]),
        places: context.input(Type::F32, &[dims.width, rows]),
        mask: ops::mask(
            &bias_input.columns(0, length).contiguous().reshape([length, 1, 1, windows.len()]),
            length,
        ),
        destinations: context.input(Type::I32, &[rows]),
        effects: vec![context.adopt(&net.caches.audio_bias).set_rows(&slots_input, &bias_input)],
        context,
    };
    forward::encode(&Stock, &net.weights, &mut pass);

    let program = Program::new(&pass.context, &pass.effects, &[], scratch)?;
    program.write(&pass.frames, &frames);
    program.write(&pass.taps, &taps);
    program.write(&pass.places, &places);
    program.write(&pass.destinations, &destinations);
    program.write(&bias_input, &bias);
    program.write(&slots_input, &slots);
    program.run()?;
    Ok(program.into_scratch())
}

impl Encoding<Stock> for Pass<'_> {
    fn frames(&mut self) -> Tensor {
        self.frames.clone()
    }

    // ggml's own convolution scrambles batches, and cannot skip the folded positions.
    fn taps(&mut self, frames: Tensor) -> Tensor {
        frames.with_zero_row().get_rows(&self.taps).reshape([
            3 * frames.shape()[0],
            self.length * self.windows,
            1,
            1,
        ])
    }

    fn places(&mut self) -> Tensor {
        self.places.clone()
    }

    fn attend(&mut self, projected: Tensor) -> Tensor {
        let width = self.net.model.dims().width;
        let [queries, keys, values] = [0, 1, 2]
            .map(|part| self.net.heads(&projected, part * width, 0..self.windows, self.length, self.length));
        self.net.attention(&queries, &keys.cast(Type::F16), &values.cast(Type::F16), &self.mask)
    }

    fn keep_audio(&mut self, layer: usize, keys_values: Tensor) {
        let width = self.net.model.dims().width;
        for (part, cache) in self.net.caches.audio[layer].iter().enumerate() {
            self.effects.push(
                self.context
                    .adopt(cache)
                    .set_rows(&self.destinations, &keys_values.columns(part * width, width)),
            );
        }
    }
}
