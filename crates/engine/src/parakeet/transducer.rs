//! Steps the searches of many windows together, with a row of the back end's step for each path.

use whisperq_model::Fault;

use super::model::Model;
use super::model::keywords::Keywords;
use super::model::vocab::Scripts;
use super::network::{Backend, Encoded, Feed, STATES_PER_SLOT, Transition, ZERO_STATE, first_state};
use super::search::{Emission, MAX_PATHS, Search};

// A search may hold one path beyond `MAX_PATHS`, and each path holds two states.
const _: () = assert!(2 * (MAX_PATHS + 1) <= STATES_PER_SLOT && STATES_PER_SLOT <= u32::BITS as usize);

/// What steers a window's search.
#[derive(Clone, Copy, Default)]
pub struct Bias<'a> {
    pub keywords: Option<&'a Keywords>,
    pub suppressed: Scripts,
}

pub fn decode(
    model: &Model,
    backend: &mut dyn Backend,
    windows: &[(Encoded, Bias)],
) -> Result<Vec<Vec<Emission>>, Fault> {
    let start = Transition { before: ZERO_STATE, token: model.vocab.blank(), after: ZERO_STATE };
    let search = |(encoded, bias): &(Encoded, _)| {
        let Bias { keywords, .. } = *bias;
        Search::new(model, keywords, encoded.frames, start)
    };
    let mut searches: Vec<Search<_>> = windows.iter().map(search).collect();
    let mut feeds = Vec::new();
    backend.begin_decode();
    loop {
        feeds.clear();
        for (search, (encoded, bias)) in searches.iter_mut().zip(windows) {
            add_feeds(search, *encoded, *bias, &mut feeds);
        }
        if feeds.is_empty() {
            return Ok(searches.into_iter().map(Search::finish).collect());
        }
        let mut scores = backend.step(&feeds)?.into_iter();
        searches.iter_mut().for_each(|search| search.advance(&mut scores));
    }
}

/// A path with a new token gets a state that no path of its window holds.
fn add_feeds(search: &mut Search<Transition>, window: Encoded, bias: Bias, feeds: &mut Vec<Feed>) {
    let first = first_state(window.slot);
    let mut held = 0u32;
    for path in search.paths() {
        // A path with a new token has no more use for the state before its last.
        let before = path.unfed.is_none().then_some(path.state.before);
        for state in before.into_iter().chain([path.state.after]).filter(|state| *state != ZERO_STATE) {
            held |= 1 << (state - first);
        }
    }
    for path in search.due() {
        let token = path.unfed.take();
        if let Some(token) = token {
            let free = held.trailing_ones();
            held |= 1 << free;
            path.state = Transition { before: path.state.after, token, after: first + free as usize };
        }
        feeds.push(Feed {
            slot: window.slot,
            frame: path.frame,
            transition: path.state,
            is_new: token.is_some(),
            suppressed: bias.suppressed,
            has_keywords: bias.keywords.is_some(),
        });
    }
}
