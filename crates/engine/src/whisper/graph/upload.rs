//! Puts the model's parameters on the device, in the form that needs the fewest operations.

use rayon::ThreadPool;

use super::cache::text_room;
use crate::ggml::{Device, Error, Program, Resident, Scratch};
use crate::ops::Matrix;
use crate::ops::graph::{Linear, TILE, upload_linear};
use crate::whisper::model::Model;
use crate::whisper::network::weights::Weights;

pub struct Parameters {
    /// A norm's gain and bias are part of the product after it.
    pub weights: Weights<Linear, ()>,
    pub audio_positions: Resident,
    pub text_positions: Resident,
    pub tokens: Resident,
    /// For each position in the text, the mask that hides later ones.
    pub causal_mask: Resident,
    /// Two rows to add to the logits, which leave only the text tokens that may be chosen: usually,
    /// and as the first.
    pub suppress: Resident,
}

impl Parameters {
    /// `step_rows` is the most rows that a step will have.
    pub fn upload(
        model: &Model,
        device: &Device,
        pool: &ThreadPool,
        step_rows: usize,
    ) -> Result<Self, Error> {
        let dims = model.dims();
        let linear = |matrix: Matrix| {
            let layer = upload_linear(device, pool, &matrix, step_rows);
            model.file.release_pages();
            layer
        };
        let weights = Weights::load(model, linear, |_| ())?;
        let table = |name: &str| Resident::from_f32(device, dims.width, &model.file.tensor(name).to_f32());
        let tokens = if can_look_up(device, &weights.output.weight) {
            weights.output.weight.clone()
        } else {
            table("decoder.token_embedding.weight")?
        };

        let room = text_room(dims);
        let hidden = |at: usize| if at % room > at / room { f32::NEG_INFINITY } else { 0.0 };
        let causal_mask: Vec<f32> = (0..room * dims.context).map(hidden).collect();
        let vocab = &model.vocab;
        let logits = dims.vocab.next_multiple_of(TILE);
        let mut usual = vec![0.0; vocab.special.end as usize];
        usual.resize(logits, f32::NEG_INFINITY);
        vocab.suppressed.iter().for_each(|token| usual[*token as usize] = f32::NEG_INFINITY);
        let mut opening = usual.clone();
        vocab.blank.iter().for_each(|token| opening[*token as usize] = f32::NEG_INFINITY);
        Ok(Self {
            audio_positions: table("encoder.positional_embedding")?,
            text_positions: table("decoder.positional_embedding")?,
            causal_mask: Resident::from_f32(device, room, &causal_mask)?,
            suppress: Resident::from_f32(device, logits, &[usual, opening].concat())?,
            weights,
            tokens,
        })
    }
}

/// CUDA cannot read single rows of every quantised type.
fn can_look_up(device: &Device, table: &Resident) -> bool {
    let built = Program::build(Scratch::new(device), 8, |graph| {
        graph.compute(graph.resident(table).get_rows(graph.indices(1, 1).1));
    });
    built.is_ok()
}
