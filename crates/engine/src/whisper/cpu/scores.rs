//! From a row of 8-bit logits to `Scores`.

use whisperq_model::TokenId;

use crate::ops::cpu::kernels::{self, Simd};
use crate::ops::cpu::rescore;
use crate::whisper::model::Model;
use crate::whisper::network::{Feed, Scores};

/// `state` is the output projection's input.
pub fn summarise<S: Simd>(simd: S, model: &Model, feed: &Feed, state: &[f32], logits: &mut [f32]) -> Scores {
    let vocab = &model.vocab;
    let (text, special) = logits[..model.dims().vocab].split_at_mut(vocab.special.end as usize);
    for token in vocab.suppressed.iter().chain(vocab.blank.iter().filter(|_| feed.opening)) {
        text[*token as usize] = f32::NEG_INFINITY;
    }
    let embedding = model.file.tensor("decoder.token_embedding.weight");
    rescore(simd, special, |index| embedding.dot_row(text.len() + index, state));
    rescore(simd, text, |index| embedding.dot_row(index, state));
    let (best, text_total) = kernels::best_and_total(simd, text);
    Scores {
        best_text: best as TokenId,
        best_text_logit: text[best],
        text_total,
        special: special.to_vec(),
        text: if feed.sampling { text.to_vec() } else { Vec::new() },
    }
}
