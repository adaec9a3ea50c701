//! The speaker models as graphs of stock ggml operations: on GPUs, and on CPUs without tuned kernels. Inputs of one length
//! share a graph, as `[channels, bins, times, inputs]`.

use anyhow::Result;
use whisperq_model::Fault;

use super::layers::{Function, INSTANCE_NORM_EPSILON, LEAKY_SLOPE, Layers, Loaded, Network, Storage};
use crate::ggml::{Device, Graph, Resident, Tensor, Workspace};
use crate::ops::{Affine, Convolution, Taps};

/// The input values of one pass. Its patches take up to 500 bytes for each, and its rows stay within what CUDA's kernels take.
const PASS_VALUES: usize = 640_000;
/// The tensors of CAM++ fit the first, and an LSTM's for one time the second, which is counted for each 1,000 input values.
const TENSORS: usize = 4000;
const TENSORS_PER_THOUSAND: usize = 800;

pub struct Graphs<N> {
    pub workspace: Workspace,
    pub network: N,
}

impl<N: Network<Device>> Loaded for Graphs<N> {
    fn run(&mut self, inputs: &[Vec<f32>]) -> Result<Vec<Vec<f32>>, Fault> {
        let [bins, channels] = N::INPUT;
        let mut order: Vec<usize> = (0..inputs.len()).collect();
        order.sort_by_key(|index| inputs[*index].len());
        let mut outputs = vec![Vec::new(); inputs.len()];
        for alike in order.chunk_by(|a, b| inputs[*a].len() == inputs[*b].len()) {
            let length = inputs[alike[0]].len();
            for pass in alike.chunks((PASS_VALUES / length).max(1)) {
                let capacity = TENSORS + length / 1000 * TENSORS_PER_THOUSAND;
                let (program, (input, output, size)) = self.workspace.build(capacity, |graph| {
                    let (input, x) = graph.input(length, pass.len());
                    let x = x.reshape([channels, bins, length / (bins * channels), pass.len()]);
                    let result = self.network.forward(&graph, x);
                    (input, graph.output(result), result.shape()[..3].iter().product::<usize>())
                })?;
                program.write(input, pass.iter().map(|index| &inputs[*index][..]));
                let results = program.run()?;
                for (place, index) in pass.iter().enumerate() {
                    outputs[*index] = results.read(output, place * size..(place + 1) * size);
                }
            }
        }
        Ok(outputs)
    }
}

pub struct Filter {
    taps: Taps,
    /// By output, channel, tap in time and tap in bins, as ggml's patches are.
    weights: Resident,
    bias: Resident,
}

impl Storage for Device {
    type Filter = Filter;
    type Affine = [Resident; 2];

    fn filter(&self, Convolution { taps, weights, bias }: Convolution) -> Result<Filter> {
        let inputs = weights.len() / bias.len();
        let count = taps.size[0] * taps.size[1];
        let weight =
            |at: usize| weights[at / inputs * inputs + at % count * (inputs / count) + at % inputs / count];
        let weights = Resident::from_f32(self, inputs, &Vec::from_iter((0..weights.len()).map(weight)))?;
        Ok(Filter { taps, weights, bias: Resident::from_f32(self, bias.len(), &bias)? })
    }

    fn affine(&self, Affine { gain, bias }: Affine) -> Result<[Resident; 2]> {
        Ok([Resident::from_f32(self, gain.len(), &gain)?, Resident::from_f32(self, bias.len(), &bias)?])
    }
}

/// Runs `work` with time as the innermost dimension.
fn over_time<'g>(x: Tensor<'g>, work: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
    work(x.permute([2, 1, 0, 3])).permute([2, 1, 0, 3])
}

/// Joins in pairs, so that each value is copied only a few times.
fn join_times<'g>(times: &[Tensor<'g>]) -> Tensor<'g> {
    match times.split_at(times.len() / 2) {
        ([], only) => only[0],
        (earlier, later) => join_times(earlier).join(join_times(later), 2),
    }
}

impl<'g> Layers<Device> for Graph<'g> {
    type Frames = Tensor<'g>;

    fn convolve(&self, Filter { taps, weights, bias }: &Filter, x: &Tensor<'g>) -> Tensor<'g> {
        let weights = self.resident(weights);
        let outputs = weights.shape()[1];
        let patches = if taps.size == [1, 1] && taps.stride == [1, 1] {
            *x
        } else {
            let filter = weights.reshape([taps.size[1], taps.size[0], x.shape()[0], outputs]);
            let [stride, padding] = [taps.stride, taps.padding()].map(|[time, bins]| [bins, time]);
            x.permute([2, 0, 1, 3]).patches(filter, stride, padding, [1, taps.dilation])
        };
        let [inputs, bins, times, count] = patches.shape();
        let product = patches.reshape([inputs, bins * times * count, 1, 1]).times(weights);
        product.reshape([outputs, bins, times, count]).add(self.resident(bias))
    }

    fn apply(&self, function: Function, x: Tensor<'g>) -> Tensor<'g> {
        match function {
            Function::Relu => x.relu(),
            Function::LeakyRelu => x.leaky_relu(LEAKY_SLOPE),
            Function::Abs => x.abs(),
            Function::Sigmoid => x.sigmoid(),
        }
    }

    fn rescale(&self, [gain, bias]: &[Resident; 2], function: Function, x: &Tensor<'g>) -> Tensor<'g> {
        self.apply(function, x.mul(self.resident(gain)).add(self.resident(bias)))
    }

    fn add(&self, x: Tensor<'g>, other: &Tensor<'g>) -> Tensor<'g> {
        x.add(*other)
    }

    fn gate(&self, x: Tensor<'g>, gate: &Tensor<'g>) -> Tensor<'g> {
        x.mul(*gate)
    }

    fn concat(&self, first: &Tensor<'g>, second: &Tensor<'g>) -> Tensor<'g> {
        // CUDA launches a kernel for each entry of the last dimension.
        let [_, _, times, count] = first.shape();
        let rows = |x: &Tensor<'g>| x.reshape([x.shape()[0], times * count, 1, 1]);
        let joined = rows(first).join(rows(second), 0);
        joined.reshape([joined.shape()[0], 1, times, count])
    }

    fn flatten(&self, x: Tensor<'g>) -> Tensor<'g> {
        let [channels, bins, times, count] = x.shape();
        x.reshape([channels * bins, 1, times, count])
    }

    fn max_pool(&self, x: &Tensor<'g>, pooled: usize) -> Tensor<'g> {
        let [channels, _, times, count] = x.shape();
        x.reshape([channels, times, count, 1]).max_of_rows(pooled).reshape([
            channels,
            1,
            times / pooled,
            count,
        ])
    }

    fn standardise(&self, x: Tensor<'g>) -> Tensor<'g> {
        over_time(x, |x| x.norm(INSTANCE_NORM_EPSILON))
    }

    fn mean(&self, x: &Tensor<'g>) -> Tensor<'g> {
        over_time(*x, |x| x.sum_rows().scale(1.0 / x.shape()[0] as f32))
    }

    fn deviation(&self, x: &Tensor<'g>) -> Tensor<'g> {
        let centred = x.add(self.mean(x).scale(-1.0));
        over_time(centred.mul(centred), |x| x.sum_rows().scale(1.0 / (x.shape()[0] - 1) as f32).sqrt())
    }

    fn recur(&self, filter: &Filter, gates: &Tensor<'g>, is_reversed: bool) -> Tensor<'g> {
        let [all, _, times, count] = gates.shape();
        let width = all / 4;
        let weights = self.resident(&filter.weights);
        let gates = gates.add(self.resident(&filter.bias));
        let mut state = None::<[Tensor; 2]>;
        let mut outputs = Vec::new();
        for time in (0..times).map(|step| if is_reversed { times - 1 - step } else { step }) {
            let own = gates.view([all, count, 1, 1], [all * times; 3], time * all);
            let sums = state.map_or_else(|| own.contiguous(), |[hidden, _]| hidden.times(weights).add(own));
            let logistic = sums.sigmoid();
            let gate = |index: usize| logistic.columns(index * width..(index + 1) * width);
            let admitted = sums.columns(2 * width..3 * width).contiguous().tanh().mul(gate(0));
            let cell = state.map_or(admitted, |[_, cell]| cell.mul(gate(1)).add(admitted));
            let hidden = cell.tanh().mul(gate(3));
            // ggml walks a graph by recursion, so each step is added by itself.
            self.compute(hidden);
            state = Some([hidden, cell]);
            outputs.push(hidden.reshape([width, 1, 1, count]));
        }
        if is_reversed {
            outputs.reverse();
        }
        join_times(&outputs)
    }
}
