//! When the jobs of a fleet arrive, and at which guests.

use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// For every this many jobs, there is one turn in which two jobs start together.
const JOBS_PER_PAIR: usize = 6;
/// One gap in this many is a long one.
const GAPS_PER_LONG_GAP: usize = 3;
const SHORT_GAP_MS: std::ops::Range<u64> = 500..5_000;
const LONG_GAP_MS: std::ops::Range<u64> = 20_000..90_000;

/// One or two jobs that start together. The next turn's gap begins when they have ended, so every
/// cell has the same jobs side by side, however slow it is.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Turn {
    /// The idle time before the turn.
    pub gap: Duration,
    /// The guests that run a job.
    pub runners: Vec<usize>,
}

/// Returns the turns for a seed. Every seed has the same shares of busy guests, pairs and long
/// gaps, and only their order and the gaps' lengths differ.
pub fn turns(seed: u64, runners: usize, jobs: usize) -> Vec<Turn> {
    let mut random = Rng::with_seed(seed);
    let mut waiting = runners_of_jobs(runners, jobs);
    random.shuffle(&mut waiting);

    let mut groups = Vec::new();
    while let Some(first) = waiting.pop() {
        let is_pair = groups.len() < jobs.div_ceil(JOBS_PER_PAIR);
        let second = waiting.iter().position(|&other| is_pair && other != first);
        groups.push([first].into_iter().chain(second.map(|at| waiting.remove(at))).collect());
    }
    random.shuffle(&mut groups);

    let gap = |number: usize| {
        let is_long = number.is_multiple_of(GAPS_PER_LONG_GAP);
        Duration::from_millis(random.u64(if is_long { LONG_GAP_MS } else { SHORT_GAP_MS }))
    };
    let mut gaps: Vec<_> = (1..=groups.len()).map(gap).collect();
    random.shuffle(&mut gaps);
    gaps.into_iter().zip(groups).map(|(gap, runners)| Turn { gap, runners }).collect()
}

/// The runner of each job. Every runner gets one job, and the nth runner gets a share of the rest
/// in proportion to 1/n.
fn runners_of_jobs(runners: usize, jobs: usize) -> Vec<usize> {
    let mut counts = vec![0; runners];
    let assign = |_| {
        let runner = (0..runners).min_by_key(|&runner| counts[runner] * (runner + 1)).unwrap();
        counts[runner] += 1;
        runner
    };
    (0..jobs).map(assign).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_mixes_busy_and_quiet_guests_pairs_and_long_gaps_in_its_own_order() {
        for seed in 0..200 {
            let all = turns(seed, 7, 24);
            assert_eq!(all, turns(seed, 7, 24));
            assert_ne!(all, turns(seed + 1, 7, 24));

            let jobs_of = |runner| all.iter().filter(|turn| turn.runners.contains(&runner)).count();
            assert_eq!((0..7).map(jobs_of).collect::<Vec<_>>(), [9, 4, 3, 2, 2, 2, 2]);
            assert_eq!(all.iter().filter(|turn| turn.runners.len() == 2).count(), 4);
            assert_eq!(all.iter().filter(|turn| turn.gap.as_secs() >= 20).count(), 6);
        }
    }

    #[test]
    fn a_single_runner_gets_every_job_one_at_a_time() {
        let runners: Vec<_> = turns(1, 1, 3).into_iter().map(|turn| turn.runners).collect();
        assert_eq!(runners, [[0], [0], [0]]);
    }
}
