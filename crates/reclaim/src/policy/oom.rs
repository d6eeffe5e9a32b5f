//! The order in which the host's OOM killer should take guests.

use super::math::to_u64;

/// The largest `oom_score_adj`. It outweighs any difference in size.
const MAX_SCORE: f64 = 1000.0;

/// The facts about a guest that decide its OOM score.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    /// The operator's weight.
    pub weight: u32,
    /// Whether the guest holds no more than its minimum.
    pub is_within_minimum: bool,
}

/// Each guest's `oom_score_adj`: the lowest weight goes first, and a guest within its minimum goes
/// last. Guests that are all alike get 0, which leaves the choice to the kernel.
pub(super) fn oom_scores(guests: &[Candidate]) -> Vec<u16> {
    let rank = |guest: &Candidate| f64::from(guest.weight.max(1)).ln();
    let unprotected = || guests.iter().filter(|guest| !guest.is_within_minimum).map(rank);
    let lightest = unprotected().fold(f64::MAX, f64::min);
    let heaviest = unprotected().fold(0.0, f64::max);
    let any_within = guests.iter().any(|guest| guest.is_within_minimum);
    // If any guest is within its minimum, the others get only the upper half of the range.
    let least = if any_within { MAX_SCORE / 2.0 } else { 0.0 };
    let score = |guest: &Candidate| {
        if guest.is_within_minimum {
            0.0
        } else if lightest < heaviest {
            least + (MAX_SCORE - least) * (heaviest - rank(guest)) / (heaviest - lightest)
        } else if any_within {
            MAX_SCORE
        } else {
            0.0
        }
    };
    let whole = |score: f64| u16::try_from(to_u64(score.round())).unwrap_or(0);
    guests.iter().map(score).map(whole).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scores<const N: usize>(guests: [(u32, bool); N]) -> Vec<u16> {
        oom_scores(
            &guests.map(|(weight, is_within_minimum)| Candidate { weight, is_within_minimum }),
        )
    }

    #[test]
    fn the_lightest_goes_first_and_one_within_its_minimum_last() {
        assert_eq!(scores([(5, false), (5, false)]), [0, 0]);
        assert_eq!(scores([(1, false), (10, false), (100, false)]), [1000, 500, 0]);
        assert_eq!(scores([(1, true), (9, false)]), [0, 1000]);
        assert_eq!(scores([(1, true), (1, false), (9, false)]), [0, 1000, 500]);
        assert_eq!(scores([(1, true)]), [0]);
    }
}
