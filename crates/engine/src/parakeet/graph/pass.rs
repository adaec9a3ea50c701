//! The encoder's graph. The windows of a pass are padded to one length. The padding is zeroed before each
//! convolution and hidden from attention, so it changes no result.

use std::sync::Arc;

use whisperq_model::Spectrogram;

use super::net::{GgmlOps, Net, PATCH, Positions};
use crate::ggml::{Error, Resident, Tensor, Type, Workspace};
use crate::ops::graph::Projected;
use crate::parakeet::model::checkpoint::Encoder;
use crate::parakeet::model::frames::{MAX_FRAMES, halved, under};
use crate::parakeet::network::forward::{self, Encoding};
use crate::parakeet::network::{Slot, encoded_frames};

/// Lengths are rounded up to this many frames.
pub const FRAME_TILE: usize = 8;
/// Added to the score of a key that is padding. The value is finite in f16, so that no row of scores can give NaN.
const HIDDEN: f32 = -3e4;

/// The activations at their widest moment, which is the stem's output and what is made of it.
pub fn bytes_per_frame(config: &Encoder) -> usize {
    let stem = 4 * halved(config.num_mel_bins, 1) * (2 * config.subsampling_conv_channels + PATCH);
    let attention = 8 * config.hidden_size + 5 * MAX_FRAMES * config.num_attention_heads;
    stem.max(attention) * size_of::<f32>()
}

/// For each of `rows` rows of each window's stem: the three spectrogram rows under it, where the windows lie end to end
/// after a row of zeros.
fn taps(windows: &[&(Slot, Arc<Spectrogram>)], rows: usize) -> Vec<usize> {
    let mut taps = Vec::with_capacity(3 * rows * windows.len());
    let mut first = 1;
    for (_, window) in windows {
        let own = (0..halved(window.frames(), 1)).flat_map(|row| under(row, window.frames()));
        taps.extend(own.map(|frame| frame.map_or(0, |frame| first + frame)));
        taps.resize(taps.len().next_multiple_of(3 * rows), 0);
        first += window.frames();
    }
    taps
}

/// Leaves each window's frames in its slot. Returns their sums, which show whether they are finite.
pub fn run(
    net: &Net,
    windows: &[&(Slot, Arc<Spectrogram>)],
    workspace: &mut Workspace,
) -> Result<Vec<f32>, Error> {
    let config = &net.model.config.encoder;
    let bins = config.num_mel_bins;
    let count = windows.len();
    let longest = windows.iter().map(|(_, window)| encoded_frames(window)).max();
    let length = longest.unwrap_or(1).next_multiple_of(FRAME_TILE);
    let rows = length * count;
    let stem_rows = 4 * rows;
    let spectra = 1 + windows.iter().map(|(_, window)| window.frames()).sum::<usize>();
    let capacity = 200 * (config.num_hidden_layers + 2);
    let (program, (inputs, indices, sums)) = workspace.build(capacity, |graph| {
        let inputs = [[bins, spectra], [1, 2 * rows], [1, rows], [length, count]]
            .map(|[columns, rows]| graph.input(columns, rows));
        let indices = [[3 * stem_rows, spectra], [stem_rows, 2], [rows, net.slots * MAX_FRAMES]]
            .map(|[count, bound]| graph.indices(count, bound));
        let [spectra, image_mask, frame_mask, key_bias] = inputs.map(|(_, x)| x);
        let [taps, is_own, destinations] = indices.map(|(_, indices)| indices);
        let under = spectra.get_rows(taps).reshape([3 * bins, stem_rows, 1, 1]);
        let patches =
            under.times(graph.resident(&net.unfolding)).add_rows(graph.resident(&net.bias_taps), is_own);
        let patches = patches.reshape([PATCH, halved(bins, 1) * stem_rows, 1, 1]);
        let ops = GgmlOps { net, graph };
        let mut pass = Pass { ops, config, length, count, patches, image_mask, frame_mask, key_bias };
        let frames = forward::encode(&ops, &net.weights, &mut pass);
        graph.compute(graph.resident(&net.frames).set_rows(destinations, frames));
        let sums = frames.reshape([frames.shape()[0] * length, count, 1, 1]).sum_rows();
        (inputs.map(|(input, _)| input), indices.map(|(input, _)| input), graph.output(sums))
    })?;

    // For each row after `halvings` halvings, whether it is its window's own.
    let is_own = |halvings: u32| {
        windows.iter().flat_map(move |(_, window)| {
            let own = halved(window.frames(), halvings);
            (0..length << (3 - halvings)).map(move |row| row < own)
        })
    };
    let [spectra, masks @ ..] = inputs;
    let [taps_input, is_own_input, destinations] = indices;
    let zeros = vec![0.0; bins];
    program.write(spectra, [&zeros[..]].into_iter().chain(windows.iter().map(|(_, window)| window.rows())));
    for (input, (halvings, inside, outside)) in
        masks.into_iter().zip([(2, 1.0, 0.0), (3, 1.0, 0.0), (3, 0.0, HIDDEN)])
    {
        let marks: Vec<f32> = is_own(halvings).map(|is_own| if is_own { inside } else { outside }).collect();
        program.write(input, [&marks[..]]);
    }
    program.write_indices(taps_input, taps(windows, stem_rows / count));
    program.write_indices(is_own_input, is_own(1).map(usize::from));
    program
        .write_indices(destinations, windows.iter().flat_map(|(slot, _)| (slot * MAX_FRAMES..).take(length)));
    Ok(program.run()?.read(sums, 0..count))
}

struct Pass<'a, 'g> {
    ops: GgmlOps<'a, 'g>,
    config: &'a Encoder,
    /// Frames in each window, with padding.
    length: usize,
    count: usize,
    patches: Tensor<'g>,
    /// 1 for a row of its window's own, and 0 for padding: after two halvings, and after three.
    image_mask: Tensor<'g>,
    frame_mask: Tensor<'g>,
    /// A row for each window.
    key_bias: Tensor<'g>,
}

impl<'g> Pass<'_, 'g> {
    /// Gives a row of channels for each pixel.
    fn depthwise(
        &self,
        x: Tensor<'g>,
        table: &Resident,
        [across, down]: [usize; 2],
        stride: usize,
        kind: Type,
    ) -> Tensor<'g> {
        let table = self.ops.graph.resident(table);
        let channels = x.shape()[0];
        let taps = across * down;
        let y = x.depthwise(table.rows(0..taps).reshape([channels, across, down, 1]), stride);
        y.reshape([channels, y.shape()[1..].iter().product(), 1, 1]).add_as(kind, table.rows(taps..taps + 1))
    }

    /// ReLU and a depthwise convolution, of the image after `halvings` halvings.
    fn halve(&self, x: Tensor<'g>, table: &Resident, halvings: u32) -> Tensor<'g> {
        let columns = halved(self.config.num_mel_bins, halvings);
        let rows = self.length << (3 - halvings);
        let x = x.relu().reshape([self.config.subsampling_conv_channels, columns, rows, self.count]);
        self.depthwise(x, table, [3, 3], 2, Type::F32)
    }

    /// Each query's score for its distance to each key, as a view of `[keys, queries, heads, windows]`.
    fn position_scores(&self, positions: &Positions, queries: Tensor<'g>) -> Tensor<'g> {
        let graph = self.ops.graph;
        let [head, length, heads, count] = queries.shape();
        let rows = length * count;
        let distances = 2 * length;
        let width = head * heads;
        let first = (MAX_FRAMES - length) * width;
        let table =
            graph.resident(&positions.rows).view([head, distances, heads, 1], [width, head, width], first);
        // All windows' queries are the rows of one product, because Vulkan does not repeat a matrix for a batch.
        let by_head = queries.view([head, length, count, heads], [head, length * width, head * length], 0);
        let shift = graph.resident(&positions.shift).reshape([head, 1, 1, heads]);
        let by_distance =
            by_head.add_as(self.ops.input_kind(), shift).reshape([head, rows, heads, 1]).times(table);
        // Each query's first key lies one place further back than that of the query before it.
        let strides = [distances - 1, distances * rows, distances * length];
        by_distance.view([length, length, heads, count], strides, length - 1)
    }
}

impl<'a, 'g> Encoding<GgmlOps<'a, 'g>> for Pass<'a, 'g> {
    type Table = Resident;
    type Positions = Positions;

    fn stem(&mut self, _: &Resident, depthwise: &Resident) -> Tensor<'g> {
        self.halve(self.patches.times(self.ops.graph.resident(&self.ops.net.stem)), depthwise, 1)
    }

    fn downsample(&mut self, depthwise: &Resident, x: Tensor<'g>) -> Tensor<'g> {
        let rows = self.image_mask.shape()[1];
        let x = x.reshape([x.shape()[0] * x.shape()[1] / rows, rows, 1, 1]).mul(self.image_mask);
        self.halve(x, depthwise, 2)
    }

    fn flatten(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let rows = self.length * self.count;
        x.reshape([x.shape()[0] * x.shape()[1] / rows, rows, 1, 1])
    }

    /// The scores for positions are attention's mask. A mask cannot differ by head, so each head counts as a window.
    fn attend(&mut self, positions: &Positions, projected: Projected<'g>) -> Tensor<'g> {
        let Self { ops, length, count, .. } = *self;
        let width = self.config.hidden_size;
        let heads = self.config.num_attention_heads;
        let head = self.config.head_width();
        let parts = [(0, Type::F32), (width, Type::F16), (2 * width, Type::F16)]
            .map(|(first, kind)| projected.part(kind, first..first + width, heads, count));
        let key_bias = self.key_bias.reshape([length, 1, 1, count]);
        let mask = self.position_scores(positions, parts[0]).add_as(Type::F16, key_bias);
        let [queries, keys, values] = parts.map(|part| part.reshape([head, length, 1, heads * count]));
        let mixed = ops.attention(queries, keys, values, mask);
        let by_frame = mixed.view([head, heads, length, count], [head * length, head, width * length], 0);
        by_frame.add_as(ops.input_kind(), ops.graph.resident(&ops.net.zeros)).reshape([
            width,
            length * count,
            1,
            1,
        ])
    }

    fn convolve(&mut self, filter: &Resident, projected: Projected<'g>) -> Tensor<'g> {
        let width = self.config.hidden_size;
        let [values, gates] =
            [0..width, width..2 * width].map(|columns| projected.part(Type::F32, columns, 1, 1));
        let gated =
            values.mul(gates.sigmoid()).mul(self.frame_mask).reshape([width, self.length, 1, self.count]);
        self.depthwise(gated, filter, [self.config.conv_kernel_size, 1], 1, self.ops.input_kind()).silu()
    }

    fn normalise(&mut self, norm: &Resident, x: Tensor<'g>) -> Tensor<'g> {
        let norm = self.ops.graph.resident(norm);
        x.norm(1e-5).mul(norm.rows(0..1)).add(norm.rows(1..2))
    }
}
