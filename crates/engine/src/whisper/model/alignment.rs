//! The decoder's heads whose attention to the audio follows the speech.

use super::layout::Dims;

/// A layer, and a head in it.
pub type Head = (usize, usize);

/// Each head costs memory in the alignment pass.
const MAX_HEADS: usize = 48;

/// The checkpoint's own heads if they fit the model, which a distilled one's may not. Otherwise those of
/// the released model of this shape, and failing that the upper layers.
pub fn heads(own: Vec<Head>, dims: &Dims, multilingual: bool) -> Vec<Head> {
    let fit = |heads: &Vec<Head>| {
        !heads.is_empty()
            && heads.iter().all(|(layer, head)| *layer < dims.decoder_layers && *head < dims.heads)
    };
    let upper = (dims.decoder_layers / 2..dims.decoder_layers)
        .flat_map(|layer| (0..dims.heads).map(move |head| (layer, head)));
    let mut heads =
        [own, released(dims, multilingual).to_vec()].into_iter().find(fit).unwrap_or(upper.collect());
    heads.truncate(MAX_HEADS);
    heads
}

/// The heads that OpenAI published, by shape, because a whisper.cpp file does not say which model it is.
#[rustfmt::skip]
fn released(dims: &Dims, multilingual: bool) -> &'static [Head] {
    match (dims.width, dims.decoder_layers, dims.mels, multilingual) {
        (384, 4, 80, true) => &[(2, 2), (3, 0), (3, 2), (3, 3), (3, 4), (3, 5)],
        (384, 4, 80, false) => &[(1, 0), (2, 0), (2, 5), (3, 0), (3, 1), (3, 2), (3, 3), (3, 4)],
        (512, 6, 80, true) => &[(3, 1), (4, 2), (4, 3), (4, 7), (5, 1), (5, 2), (5, 4), (5, 6)],
        (512, 6, 80, false) => &[(3, 3), (4, 7), (5, 1), (5, 5), (5, 7)],
        (768, 12, 80, true) => &[(5, 3), (5, 9), (8, 0), (8, 4), (8, 7), (8, 8), (9, 0), (9, 7), (9, 9), (10, 5)],
        (1024, 24, 80, true) => &[(13, 15), (15, 4), (15, 15), (16, 1), (20, 0), (23, 4)],
        (1280, 32, 128, true) => &[(7, 0), (10, 17), (12, 18), (13, 12), (16, 1), (17, 14), (19, 11), (21, 4), (24, 1), (25, 6)],
        (1280, 4, 128, true) => &[(2, 4), (2, 11), (3, 3), (3, 6), (3, 11), (3, 14)],
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::whisper::Model;

    #[test]
    fn heads_that_do_not_fit_are_replaced() {
        let model = Model::tiny();
        assert_eq!(heads(vec![(1, 1)], model.dims(), true), [(1, 1)]);
        assert_eq!(heads(vec![(1, 1), (31, 0)], model.dims(), true), model.alignment_heads);
        let distilled = Dims { decoder_layers: 2, ..*model.dims() };
        assert_eq!(
            heads(model.alignment_heads.clone(), &distilled, true),
            [0, 1, 2, 3, 4, 5].map(|head| (1, head))
        );
    }
}
