//! The encoder's graph. The windows of a pass are padded to one length, and the padding is masked.

use super::cache::AUDIO_ROOM;
use super::net::Net;
use super::ops::{GgmlOps, Span};
use crate::ggml::{Error, Indices, Tensor, Type, Workspace};
use crate::ops::graph::{self, Projected, TILE};
use crate::whisper::model::{Dims, POSITIONS};
use crate::whisper::network::Slot;
use crate::whisper::network::features::Features;
use crate::whisper::network::forward::{self, Encoding};

/// A pass of this size fills the largest GPU. There are two mel frames to a position, and some CUDA kernels take
/// at most 65,535 rows.
const MAX_PASS_POSITIONS: usize = 10 * AUDIO_ROOM;
/// Padding of up to this many positions costs less than another pass.
const CHEAP_PADDING: usize = 512;

/// The activations at their widest moment, and the mask.
fn bytes_per_position(dims: &Dims) -> usize {
    (12 * dims.width + 2 * AUDIO_ROOM) * size_of::<f32>()
}

/// The most positions that a pass may have within `bytes` of memory.
pub fn pass_positions(dims: &Dims, bytes: usize) -> usize {
    // Without fused attention the scores are the largest tensor, and kernels index with 32 bits.
    let widest = (4 * dims.width).max(dims.heads * AUDIO_ROOM);
    MAX_PASS_POSITIONS.min(bytes / bytes_per_position(dims)).min(i32::MAX as usize / widest)
}

pub fn pass_bytes(dims: &Dims, positions: usize) -> usize {
    positions.max(AUDIO_ROOM) * bytes_per_position(dims)
}

/// Groups windows of like length into passes of at most `max_positions` padded positions, or of one window.
pub fn passes(lengths: &[usize], max_positions: usize) -> Vec<Vec<usize>> {
    graph::passes(lengths, TILE, max_positions, CHEAP_PADDING)
}

struct Pass<'a, 'g> {
    ops: GgmlOps<'a, 'g>,
    span: Span,
    spectra: Tensor<'g>,
    /// The rows under each convolution's taps.
    taps: [Indices<'g>; 2],
    positions: Indices<'g>,
    mask: Tensor<'g>,
    /// Each position's row in the caches.
    destinations: Indices<'g>,
}

pub fn run(net: &Net, windows: &[&(Slot, Features)], workspace: &mut Workspace) -> Result<(), Error> {
    let dims = net.model.dims();
    let caches = &net.caches;
    let features = || windows.iter().map(|(_, features)| features);
    let length = features().map(Features::len).max().unwrap_or(1).next_multiple_of(TILE);
    let rows = length * windows.len();
    let frames = features().map(|features| features.frames.len()).sum::<usize>().next_multiple_of(TILE);

    let mut frame_taps = Vec::new();
    let mut taps = Vec::new();
    let mut positions = Vec::new();
    let mut spectra = 0;
    for features in features() {
        let first_frame = frame_taps.len() / 3;
        frame_taps.extend(features.frames.as_flattened().iter().map(|row| spectra + row));
        taps.extend(
            features.taps.as_flattened().iter().map(|tap| tap.map_or(frames, |row| first_frame + row)),
        );
        taps.resize(taps.len().next_multiple_of(3 * length), frames);
        positions.extend(&features.position_ids);
        positions.resize(positions.len().next_multiple_of(length), 0);
        spectra += features.spectrogram.rows().len() / dims.mels;
    }
    frame_taps.resize(3 * frames, 0);

    let capacity = Net::capacity(dims.encoder_layers + dims.decoder_layers);
    let (program, (spectra_input, inputs)) = workspace.build(capacity, |graph| {
        let ops = GgmlOps { net, graph };
        let (spectra_input, spectra_rows) = graph.input(dims.mels, spectra);
        let inputs = [
            (3 * frames, spectra),
            (3 * rows, frames + 1),
            (rows, POSITIONS),
            (rows, caches.idle_slot()),
            (rows, AUDIO_ROOM * caches.sequences()),
        ]
        .map(|(count, bound)| graph.indices(count, bound));
        let [frame_taps, taps, positions, slots, destinations] = inputs.map(|(_, indices)| indices);
        let mut pass = Pass {
            ops,
            span: Span::dense(0, windows.len(), length),
            spectra: spectra_rows,
            taps: [frame_taps, taps],
            positions,
            mask: ops.mask(&caches.audio_bias, length, slots),
            destinations,
        };
        forward::encode(&ops, &net.parameters.weights, &mut pass);
        (spectra_input, inputs.map(|(input, _)| input))
    })?;

    let slots = || windows.iter().map(|(slot, _)| *slot);
    let destinations =
        slots().flat_map(|slot| (caches.entry(slot).sequence * AUDIO_ROOM..).take(length)).collect();
    let slots = slots().flat_map(|slot| std::iter::repeat_n(slot, length)).collect();
    program.write(spectra_input, features().map(|features| features.spectrogram.rows()));
    for (input, indices) in inputs.into_iter().zip([frame_taps, taps, positions, slots, destinations]) {
        program.write_indices(input, indices);
    }
    program.run().map(drop)
}

/// ggml's own convolution scrambles batches, and cannot skip the folded positions.
fn side_by_side<'g>(rows: Tensor<'g>, taps: Indices<'g>) -> Tensor<'g> {
    let gathered = rows.get_rows(taps);
    let [width, count, ..] = gathered.shape();
    gathered.reshape([3 * width, count / 3, 1, 1])
}

impl<'a, 'g> Encoding<GgmlOps<'a, 'g>> for Pass<'a, 'g> {
    fn frames(&mut self) -> Tensor<'g> {
        side_by_side(self.spectra, self.taps[0])
    }

    fn taps(&mut self, frames: Tensor<'g>) -> Tensor<'g> {
        side_by_side(frames.with_zero_row(), self.taps[1])
    }

    fn position_embeddings(&mut self) -> Tensor<'g> {
        self.ops.graph.resident(&self.ops.net.parameters.audio_positions).get_rows(self.positions)
    }

    fn attend(&mut self, projected: Projected<'g>) -> Tensor<'g> {
        let ops = self.ops;
        let width = ops.net.model.dims().width;
        let queries = projected.part(Type::F32, 0..width, 1, 1);
        let keys_values = projected.part(Type::F16, width..3 * width, 1, 1);
        let [keys, values] = [0, 1].map(|part| ops.heads(keys_values, part, self.span));
        ops.attention(ops.heads(queries, 0, self.span), keys, values, self.mask)
    }

    fn store_cross_kv(&mut self, layer: usize, keys_values: Tensor<'g>) {
        let GgmlOps { net, graph } = self.ops;
        graph.compute(graph.resident(&net.caches.audio[layer]).set_rows(self.destinations, keys_values));
    }
}
