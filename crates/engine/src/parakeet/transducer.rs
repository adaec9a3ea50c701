//! Steps the prediction network and the joint network for the paths of many windows at once.
//!
//! The back end does the matrix products. All else is a few thousand operations a row, and is done here.

use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::Fault;

use super::model::Model;
use super::network::Backend;
use super::network::weights::Product;
use super::search::{Bias, Emission, Path, Search};

/// Fewer rows than this are not worth waking another thread for.
const ROWS_PER_TASK: usize = 4;

/// The LSTM after a path's tokens.
#[derive(Clone)]
struct State {
    /// `hidden` and `cell` have a row for each layer.
    hidden: Vec<f32>,
    cell: Vec<f32>,
    /// The state's input to the joint network.
    prediction: Vec<f32>,
}

/// Each window is its encoded frames and what steers its search.
pub fn decode(
    model: &Model,
    backend: &mut dyn Backend,
    pool: &ThreadPool,
    windows: &[(&[f32], Bias)],
) -> Result<Vec<Vec<Emission>>, Fault> {
    let width = model.config.decoder_hidden_size;
    let outputs = model.config.logits();
    let zeros = vec![0.0; model.config.num_decoder_layers * width];
    let start = Arc::new(State { hidden: zeros.clone(), cell: zeros, prediction: Vec::new() });
    let search =
        |(frames, bias): &(&[f32], _)| Search::new(model, *bias, frames.len() / width, start.clone());
    let mut searches: Vec<Search<_>> = windows.iter().map(search).collect();
    loop {
        let unfed = searches.iter_mut().flat_map(Search::due).filter(|path| path.unfed.is_some());
        predict(model, backend, pool, unfed.collect())?;
        let mut joined = Vec::new();
        let mut due = Vec::new();
        for (search, (frames, _)) in searches.iter_mut().zip(windows) {
            let first = joined.len() / width;
            for path in search.due() {
                let terms = frames[path.frame * width..].iter().zip(&path.state.prediction);
                joined.extend(terms.map(|(frame, prediction)| (frame + prediction).max(0.0)));
            }
            let rows = first..joined.len() / width;
            due.extend((!rows.is_empty()).then_some((search, rows)));
        }
        if due.is_empty() {
            return Ok(searches.into_iter().map(Search::finish).collect());
        }
        let logits = backend.multiply(Product::Logits, &joined)?;
        for_each(pool, due, |(search, rows)| {
            search.advance(&logits[rows.start * outputs..rows.end * outputs])
        });
    }
}

/// Feeds each path's last token to the LSTM.
fn predict(
    model: &Model,
    backend: &mut dyn Backend,
    pool: &ThreadPool,
    mut paths: Vec<&mut Path<Arc<State>>>,
) -> Result<(), Fault> {
    let width = model.config.decoder_hidden_size;
    let count = paths.len();
    if count == 0 {
        return Ok(());
    }
    let embedding = model.file.tensor("decoder.embedding");
    let mut x = vec![0.0; count * width];
    for (token, row) in paths.iter_mut().filter_map(|path| path.unfed.take()).zip(x.chunks_mut(width)) {
        embedding.read_row(token as usize, row);
    }
    let mut states: Vec<State> = paths.iter().map(|path| State::clone(&path.state)).collect();
    for layer in 0..model.config.num_decoder_layers {
        let own = layer * width..(layer + 1) * width;
        let inputs: Vec<&[f32]> =
            x.chunks(width).zip(&states).flat_map(|(x, state)| [x, &state.hidden[own.clone()]]).collect();
        let gates = backend.multiply(Product::Gates(layer), &inputs.concat())?;
        let rows = states.iter_mut().zip(gates.chunks(4 * width)).zip(x.chunks_mut(width));
        for_each(pool, rows.collect(), |((state, gates), out)| {
            lstm_cell(gates, &mut state.cell[own.clone()], out);
            state.hidden[own.clone()].copy_from_slice(out);
        });
    }
    let predictions = backend.multiply(Product::Prediction, &x)?;
    for ((path, state), prediction) in paths.into_iter().zip(states).zip(predictions.chunks(width)) {
        path.state = Arc::new(State { prediction: prediction.to_vec(), ..state });
    }
    Ok(())
}

/// `gates` has the input gate, the forget gate, the candidate and the output gate, one after another.
fn lstm_cell(gates: &[f32], cell: &mut [f32], hidden: &mut [f32]) {
    let logistic = |x: f32| 1.0 / (1.0 + (-x).exp());
    let tanh = |x: f32| 2.0 * logistic(2.0 * x) - 1.0;
    let width = cell.len();
    for (at, (cell, hidden)) in cell.iter_mut().zip(hidden).enumerate() {
        let [input, forget, candidate, output] = [0, 1, 2, 3].map(|gate| gates[gate * width + at]);
        *cell = logistic(forget) * *cell + logistic(input) * tanh(candidate);
        *hidden = logistic(output) * tanh(*cell);
    }
}

fn for_each<T: Send>(pool: &ThreadPool, rows: Vec<T>, work: impl Fn(T) + Send + Sync) {
    if rows.len() < 2 * ROWS_PER_TASK {
        return rows.into_iter().for_each(work);
    }
    pool.install(|| rows.into_par_iter().with_min_len(ROWS_PER_TASK).for_each(work));
}
