//! One piece of a recording through the engine, until its voice is accounted for.
//!
//! Whisper may stop early and say so, or leave speech out and say nothing: it can write a heading for
//! twenty seconds of reading. The first needs the rest heard, and the second is mended by halves.

use std::ops::Range;
use std::time::Instant;

use futures_util::future::{BoxFuture, FutureExt};

use super::Admission;
use crate::audio::Piece;
use crate::engine::{Heard, Window};
use crate::protocol::language::Language;
use crate::protocol::{Error, SAMPLE_RATE, seconds};
use crate::transcript::is_invented;

/// Even slow speech has about this many for each second of voice.
const TOKENS_PER_SECOND: f64 = 3.0;
/// Seconds of voice without words, from which a stretch is suspect.
const UNEXPLAINED: f64 = 2.5;
const MOST_HALVINGS: usize = 3;

/// What was heard from a sample of the piece on. Those without words are left out.
pub type Passes = Vec<(usize, Heard)>;

pub struct Hearing {
    pub piece: Piece,
    pub passes: Passes,
    /// When its first window entered the engine, and in a batch of how many.
    pub entered: Option<(Instant, usize)>,
}

pub struct Listener<'a> {
    pub admission: &'a Admission,
    /// Every window's settings, without samples.
    pub template: Window,
    /// Whether the piece knows where its voice is.
    pub detects_voice: bool,
}

impl Listener<'_> {
    pub async fn hear(&self, piece: Piece) -> Result<Hearing, Error> {
        let whole = 0..piece.samples.len();
        let (mut passes, entered) = self.listen(&piece, whole.clone(), None).await?;
        if self.detects_voice {
            passes = self.mend(&piece, whole, passes, MOST_HALVINGS).await?;
        }
        Ok(Hearing { piece, passes, entered })
    }

    /// `language` is what a longer stretch around the span was heard in, which is the better judge.
    async fn listen(
        &self,
        piece: &Piece,
        span: Range<usize>,
        language: Option<Language>,
    ) -> Result<(Passes, Option<(Instant, usize)>), Error> {
        let (mut passes, mut entered, mut next) = (Passes::new(), None, Some(span.start));
        while let Some(from) = next.filter(|from| piece.voice_in(*from..span.end) > 0.0) {
            let samples = &piece.samples[from..span.end];
            let mut window = Window {
                samples: if samples.len() == piece.samples.len() {
                    piece.samples.clone()
                } else {
                    samples.into()
                },
                align: self.template.align || piece.overlaps,
                ..self.template.clone()
            };
            if let Some(language) = language.or(language_of(&passes)) {
                window.languages = vec![language];
            }
            let outcome = self.admission.submit(window).await?;
            entered.get_or_insert((outcome.started, outcome.batch_size));
            let heard = outcome.heard;
            next = heard.resume_at.map(|at| from + at);
            let is_doubted =
                self.detects_voice && is_invented(&heard, piece.voice_in(from..next.unwrap_or(span.end)));
            if heard.tokens().next().is_some() && !is_doubted {
                passes.push((from, heard));
            }
        }
        Ok((passes, entered))
    }

    fn mend<'s>(
        &'s self,
        piece: &'s Piece,
        span: Range<usize>,
        passes: Passes,
        halvings: usize,
    ) -> BoxFuture<'s, Result<Passes, Error>> {
        async move {
            if halvings == 0 || !leaves_voice_out(piece, &span, &passes) {
                return Ok(passes);
            }
            let middle = middle(piece, &span);
            let halves = [span.start..middle, middle..span.end];
            let (first, second) = tokio::try_join!(
                self.listen(piece, halves[0].clone(), language_of(&passes)),
                self.listen(piece, halves[1].clone(), language_of(&passes))
            )?;
            let heard = [first.0, second.0];
            // Music leaves its voice unexplained too, but no half of it gives fluent text.
            let is_fluent = |(half, passes): (&Range<usize>, &Passes)| {
                tokens(passes) >= (TOKENS_PER_SECOND * 0.7 * piece.voice_in(half.clone())).max(7.0)
            };
            if !halves.iter().zip(&heard).any(is_fluent) {
                return Ok(passes);
            }
            let mut mended = Passes::new();
            for (half, passes) in halves.into_iter().zip(heard) {
                mended.extend(self.mend(piece, half, passes, halvings - 1).await?);
            }
            // A whole window is heard better than its halves, unless they have clearly more.
            Ok(if tokens(&mended) > 1.1 * tokens(&passes) + 3.0 { mended } else { passes })
        }
        .boxed()
    }
}

fn language_of(passes: &Passes) -> Option<Language> {
    passes.first().map(|(_, heard)| heard.language)
}

fn tokens(passes: &Passes) -> f64 {
    passes.iter().filter(|(_, heard)| !heard.incomplete).map(|(_, heard)| heard.tokens().count() as f64).sum()
}

/// Whether the whole span, the stretch up to some segment's end or that after the last has too few
/// tokens for its voice.
fn leaves_voice_out(piece: &Piece, span: &Range<usize>, passes: &Passes) -> bool {
    let segments = passes.iter().flat_map(|(from, heard)| {
        heard
            .segments
            .iter()
            .map(move |segment| (from + (segment.end * SAMPLE_RATE as f64) as usize, segment.tokens.len()))
    });
    let is_sparse = |stretch: Range<usize>, tokens: f64| {
        let voice = piece.voice_in(stretch);
        voice - tokens / TOKENS_PER_SECOND > UNEXPLAINED.max(0.3 * voice)
    };
    let mut start = span.start;
    is_sparse(span.clone(), tokens(passes))
        || segments.chain([(span.end, 0)]).any(|(end, tokens)| {
            let stretch = start..end;
            start = start.max(end);
            is_sparse(stretch, tokens as f64)
        })
}

/// In the longest pause that is not near either end, if there is one.
fn middle(piece: &Piece, span: &Range<usize>) -> usize {
    let centre = |pause: &Range<f64>| {
        (((pause.start + pause.end) / 2.0 - seconds(piece.offset)) * SAMPLE_RATE as f64) as usize
    };
    let inner = span.start + span.len() / 5..span.end - span.len() / 5;
    let pauses = piece.pauses.iter().filter(|pause| inner.contains(&centre(pause)));
    pauses
        .max_by(|a, b| (a.end - a.start).total_cmp(&(b.end - b.start)))
        .map_or(span.start + span.len() / 2, centre)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Segment, Spoken};

    #[test]
    fn voice_without_enough_tokens_is_noticed_wherever_it_lies() {
        // Voice for 20 s, and none for 8 more.
        let piece = Piece { voiced: (0..1750).map(|frame| frame < 1250).collect(), ..Piece::default() };
        let is_left_out = |segments: &[(f64, usize)]| {
            let token = Spoken { token: 0, bytes: Vec::new(), probability: 1.0, time: None };
            let segment = |(end, count): &(f64, usize)| Segment {
                start: 0.0,
                end: *end,
                tokens: vec![token.clone(); *count],
            };
            let heard = Heard::complete(Language::ENGLISH, segments.iter().map(segment).collect());
            leaves_voice_out(&piece, &(0..28 * SAMPLE_RATE), &vec![(0, heard)])
        };
        // No one stretch lacks enough, but all do together.
        assert!(is_left_out(&[(5.0, 9), (10.0, 9), (15.0, 9), (20.0, 9)]));
        assert!(!is_left_out(&[(8.0, 25), (19.0, 30)]) && !is_left_out(&[(28.0, 50)]));
        assert!(
            is_left_out(&[(20.0, 4)])
                && is_left_out(&[(12.0, 70)])
                && is_left_out(&[(5.0, 30), (14.0, 9), (20.0, 40)])
        );
    }
}
