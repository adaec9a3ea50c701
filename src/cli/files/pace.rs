//! How many files to have in flight: enough to fill the workers' batches, and no more than they soon finish.

use std::time::Duration;

/// The time that a file should take: under half of the usual `limits.request_timeout_s`, so that other callers still get in.
const TARGET: Duration = Duration::from_secs(20);
/// For each worker: the files at first, and at least. With fewer, the queue group leaves some workers idle.
const FIRST_FILES: usize = 8;
const MIN_FILES: usize = 4;
/// Each file in flight may hold a file open.
const MAX_FILES: usize = 512;

pub struct Pace {
    limit: usize,
    least: usize,
    most: usize,
    target: Duration,
}

impl Pace {
    /// `room` is the most that the workers should get, and `timeout` what each file is allowed.
    pub fn new(workers: usize, room: usize, timeout: Option<Duration>) -> Self {
        let most = room.clamp(1, MAX_FILES);
        let least = if timeout.is_some() { 1 } else { (MIN_FILES * workers).clamp(1, most) };
        let target = timeout.map_or(TARGET, |timeout| TARGET.min(timeout / 2));
        Self { limit: (FIRST_FILES * workers).clamp(1, most), least, most, target }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// A file that was sent under `sent_under` has come back, which shows how many the pool finishes in the
    /// target's time. The limit takes one step that way, and so at most doubles with each round of files.
    pub fn record(&mut self, sent_under: usize, took: Duration) {
        let has_room = took.mul_f64((self.limit + 1) as f64 / sent_under as f64) < self.target;
        let limit = if has_room { self.limit + 1 } else { self.limit - 1 };
        self.limit = limit.clamp(self.least, self.most);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn any_pool_is_kept_busy_and_its_queue_short() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (workers, room) = (random.usize(1..9), random.usize(1..2000));
            // A pool that finishes a file in this many seconds, in order.
            let each = 10f64.powf(4.0 * random.f64() - 2.0);
            let (mut pace, mut sent, mut now) = (Pace::new(workers, room, None), VecDeque::new(), 0.0);
            let (least, most) = ((MIN_FILES * workers).min(room), room.min(MAX_FILES));
            let ideal = (TARGET.as_secs_f64() / each).clamp(least as f64, most as f64);
            for done in 0..5000 {
                sent.resize(sent.len().max(pace.limit()), (pace.limit(), now));
                now += each;
                let (limit, at) = sent.pop_front().unwrap();
                pace.record(limit, Duration::from_secs_f64(now - at));
                let share = pace.limit() as f64 / ideal;
                assert!((least..=most).contains(&pace.limit()), "seed {seed}");
                assert!(done < 1000 || (0.5..1.3).contains(&share), "seed {seed}: {share}");
            }
        }
    }
}
