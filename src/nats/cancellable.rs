//! The work on this worker that can still be cancelled, by its names.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// A cancellation can overtake its request, as while that is handed to a peer, so it is remembered for this long.
const REMEMBER_FOR: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 1024;

#[derive(Clone, Default)]
pub struct Cancellable(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    next: u64,
    work: HashMap<u64, (Vec<String>, CancellationToken)>,
    recent: VecDeque<(String, Instant)>,
}

/// One request's or job's place in the list, until it leaves or is dropped.
pub struct Entry {
    list: Cancellable,
    key: u64,
    cancelled: CancellationToken,
}

impl Cancellable {
    pub fn enter_job(&self, id: &str) -> Entry {
        self.enter(vec![id.to_owned()])
    }

    pub fn enter_request(&self, id: Option<&str>, token: Option<&str>, arrived: Instant) -> Entry {
        let entry = self.enter(id.into_iter().chain(token).map(str::to_owned).collect());
        // An id may be used again for a later request, and a token may not.
        let is_meant =
            |(name, at): &(String, Instant)| token == Some(name) || (id == Some(name) && arrived <= *at);
        let mut state = self.0.lock();
        let stale = state.recent.partition_point(|(_, at)| at.elapsed() > REMEMBER_FOR);
        state.recent.drain(..stale);
        if state.recent.iter().any(is_meant) {
            entry.cancelled.cancel();
        }
        entry
    }

    fn enter(&self, names: Vec<String>) -> Entry {
        let cancelled = CancellationToken::new();
        let mut state = self.0.lock();
        state.next += 1;
        let key = state.next;
        state.work.insert(key, (names, cancelled.clone()));
        Entry { list: self.clone(), key, cancelled }
    }

    /// Cancels all work of that name, and says whether there was any.
    pub fn cancel(&self, name: &str) -> bool {
        let mut state = self.0.lock();
        if state.recent.len() == MAX_REMEMBERED {
            state.recent.pop_front();
        }
        state.recent.push_back((name.to_owned(), Instant::now()));
        let named = state.work.values().filter(|(names, _)| names.iter().any(|own| own == name));
        named.map(|(_, cancelled)| cancelled.cancel()).count() > 0
    }
}

impl Entry {
    /// Runs the work, or drops it and returns `None` if the entry is cancelled first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.cancelled.cancelled() => None,
            outcome = work => Some(outcome),
        }
    }

    /// Makes further cancellations too late, and says whether one came before.
    pub fn leave(&self) -> bool {
        self.list.0.lock().work.remove(&self.key);
        self.cancelled.is_cancelled()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.leave();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancellation_that_came_first_holds_for_its_own_request_and_not_for_a_later_one() {
        let list = Cancellable::default();
        let before = Instant::now();
        assert!(!list.cancel("a"));
        let after = Instant::now() + Duration::from_millis(1);
        let is_cancelled =
            |id, token, arrived| list.enter_request(id, token, arrived).cancelled.is_cancelled();
        assert!(is_cancelled(Some("a"), None, before) && is_cancelled(None, Some("a"), after));
        assert!(!is_cancelled(Some("a"), Some("b"), after) && !list.enter_job("a").cancelled.is_cancelled());
        assert!(!list.cancel("a"));
    }
}
