//! From a row of 8-bit logits to `Scores`.

use super::kernels::{self, Simd};
use crate::batched::{Feed, Scores};
use crate::model::{Model, TokenId};

/// The output projection's rounding error is larger than that of all other layers together, so the
/// few logits this close to the best are computed again from the file's weights.
const CONTENDING: f32 = 2.5;
const MOST_CONTENDERS: usize = 12;

/// `state` is the output projection's input.
pub fn summarise<S: Simd>(simd: S, model: &Model, feed: &Feed, state: &[f32], logits: &mut [f32]) -> Scores {
    let vocab = &model.vocab;
    let (text, special) = logits[..model.dims().vocab].split_at_mut(vocab.special.end as usize);
    for token in vocab.suppressed.iter().chain(vocab.blank.iter().filter(|_| feed.opening)) {
        text[*token as usize] = f32::NEG_INFINITY;
    }
    let embedding = model.file.tensor("decoder.token_embedding.weight");
    let mut row = vec![0.0; state.len()];
    for (first, logits) in [(text.len(), &mut *special), (0, &mut *text)] {
        let mut contenders = kernels::near_best(simd, logits, CONTENDING);
        contenders.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
        for index in contenders.into_iter().take(MOST_CONTENDERS) {
            embedding.read_row(first + index, &mut row);
            logits[index] = row.iter().zip(state).map(|(weight, value)| weight * value).sum();
        }
    }
    let (best, text_total) = kernels::best_and_total(simd, text);
    Scores {
        best_text: best as TokenId,
        best_text_logit: text[best],
        text_total,
        special: special.to_vec(),
        text: if feed.sampling { text.to_vec() } else { Vec::new() },
    }
}
