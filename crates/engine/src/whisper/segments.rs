//! Reads a finished row's tokens as timed segments.

use whisperq_model::{Segment, TokenId};
use whisperq_protocol::seconds;

use super::model::{SAMPLES_PER_POSITION, Vocab};

/// Also returns where to resume, if the model stopped early and at least `shortest_rest` samples are left. The model
/// shows that it stopped early by opening a segment after the last one that it closed.
pub fn read(
    written: &[TokenId],
    probabilities: &[f32],
    samples: usize,
    shortest_rest: usize,
    vocab: &Vocab,
) -> (Vec<Segment>, Option<usize>) {
    let first_time = vocab.special.first_time();
    let segment = |start, end, tokens| Segment { start: seconds(start), end: seconds(end), tokens };
    let mut segments = Vec::new();
    let mut start = 0;
    let mut closed_at = 0;
    let mut text = Vec::new();
    let mut open = true;
    for (&token, probability) in written.iter().zip(probabilities) {
        let Some(steps) = token.checked_sub(first_time) else {
            text.push(vocab.token(token, *probability));
            continue;
        };
        // A time can lie over a second past the audio.
        let time = (steps as usize * SAMPLES_PER_POSITION).min(samples);
        open = text.is_empty();
        if !open {
            segments.push(segment(start, time, std::mem::take(&mut text)));
            closed_at = time;
        }
        start = time;
    }
    if open && closed_at > 0 && samples - closed_at >= shortest_rest {
        return (segments, Some(closed_at));
    }
    if !text.is_empty() {
        segments.push(segment(start, samples, text));
    }
    (segments, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::whisper::Model;
    use whisperq_protocol::SAMPLE_RATE;

    #[test]
    fn only_a_reopened_segment_resumes() {
        let vocab = &Model::tiny().vocab;
        let at = |second: TokenId| vocab.special.first_time() + 50 * second;
        let read = |tokens: &[TokenId]| {
            let (segments, resume_at) = read(tokens, &[1.0; 9], 5 * SAMPLE_RATE, 1, vocab);
            (segments.iter().map(|segment| (segment.start, segment.end)).collect::<Vec<_>>(), resume_at)
        };
        assert_eq!(read(&[9, 9]), (vec![(0.0, 5.0)], None));
        assert_eq!(read(&[at(1), 9]), (vec![(1.0, 5.0)], None));
        assert_eq!(read(&[at(0), 9, at(2)]), (vec![(0.0, 2.0)], None));
        assert_eq!(read(&[at(0), 9, at(2), at(3), 9, at(7)]), (vec![(0.0, 2.0), (3.0, 5.0)], None));
        assert_eq!(read(&[at(0), 9, at(2), at(3)]), (vec![(0.0, 2.0)], Some(2 * SAMPLE_RATE)));
        assert_eq!(read(&[at(0), 9, at(2), at(2), 9]), (vec![(0.0, 2.0)], Some(2 * SAMPLE_RATE)));
        assert_eq!(read(&[at(0), 9, at(6), at(6)]), (vec![(0.0, 5.0)], None));
    }
}
