//! Sends each span to the speaker models too, and holds its text until its voices have come.

use std::collections::VecDeque;
use std::sync::Arc;

use whisperq_model::{Piece, WindowId};
use whisperq_protocol::seconds;

use crate::data::{Event, Span};

#[derive(Default)]
pub struct Voices {
    /// In the order of their events.
    spans: VecDeque<OpenSpan>,
    /// The id of the first of `spans`.
    first: WindowId,
}

struct OpenSpan {
    /// Taken when they are submitted.
    samples: Option<Arc<[f32]>>,
    offset: usize,
    shared_until: usize,
    pieces: Option<Vec<Piece>>,
    /// The event, and whether any of the span's text has passed the quality rules.
    text: Option<(Event, bool)>,
}

impl Voices {
    pub fn push(&mut self, &Span { ref samples, offset, shared_until, .. }: &Span) {
        let samples = Some(samples.clone()).filter(|samples| !samples.is_empty());
        let pieces = samples.is_none().then(Vec::new);
        self.spans.push_back(OpenSpan { samples, offset, shared_until, pieces, text: None });
    }

    pub fn next_to_submit(&mut self) -> Option<(WindowId, Arc<[f32]>)> {
        (self.first..).zip(&mut self.spans).find_map(|(id, span)| Some((id, span.samples.take()?)))
    }

    /// What the span before has covered is left out.
    pub fn on_pieces(&mut self, id: WindowId, mut pieces: Vec<Piece>) {
        let Some(span) = id.checked_sub(self.first).and_then(|index| self.spans.get_mut(index as usize))
        else {
            return;
        };
        for piece in &mut pieces {
            let start = (piece.time.start + seconds(span.offset)).max(seconds(span.shared_until));
            piece.time = start..piece.time.end + seconds(span.offset);
            piece.heard_as.iter_mut().for_each(|voice| voice.window += span.offset);
        }
        pieces.retain(|piece| !piece.time.is_empty());
        span.pieces = Some(pieces);
    }

    pub fn on_text(&mut self, event: Event, has_speech: bool) {
        if let Some(span) = self.spans.iter_mut().find(|span| span.text.is_none()) {
            span.text = Some((event, has_speech));
        }
    }

    /// Sound whose text was dropped, such as music, has no speaker.
    pub fn next_event(&mut self) -> Option<Event> {
        self.spans.front().filter(|span| span.text.is_some() && span.pieces.is_some())?;
        let span = self.spans.pop_front()?;
        self.first += 1;
        let (event, has_speech) = span.text?;
        Some(Event { pieces: span.pieces.filter(|_| has_speech).unwrap_or_default(), ..event })
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// How many spans are waiting for the speaker models.
    pub fn unfinished(&self) -> usize {
        self.spans.iter().filter(|span| span.pieces.is_none()).count()
    }
}
