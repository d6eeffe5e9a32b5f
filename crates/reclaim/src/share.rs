//! Dividing a tight budget.

use crate::tuning::*;

/// What a guest does with its memory, as the host measures it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Activity {
    /// It uses its memory. This is assumed until something else is measured.
    #[default]
    Working,
    /// It scans through more memory than the whole budget could hold.
    Streaming,
    /// It hardly runs.
    Sleeping,
}

/// A guest's claim on the budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    /// What it gets however small the budget is.
    pub floor: u64,
    /// What it would hold if it were left alone for a moment.
    pub demand: u64,
    /// What it holds on top of that, but has freed lazily.
    pub lazy: u64,
    /// The operator's weight.
    pub weight: u32,
    /// What it does with its memory.
    pub activity: Activity,
    /// It has more memory than the whole budget, and refaults heavily.
    pub overflows: bool,
}

impl Claim {
    fn ceiling(&self, level: u64, streamers_count_as_working: bool) -> u64 {
        let factor = match self.activity {
            Activity::Working => WORKING_FACTOR,
            Activity::Streaming if streamers_count_as_working => WORKING_FACTOR,
            Activity::Streaming => STREAMING_FACTOR,
            Activity::Sleeping => SLEEPING_FACTOR,
        };
        level.saturating_mul(factor * u64::from(self.weight.max(1))).max(self.floor)
    }
}

/// How a budget is divided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shares {
    /// Bytes for each unit of weight, or `None` if every guest can have what it wants.
    level: Option<u64>,
    /// What is left of the budget when every guest has what it wants.
    spare: u64,
    /// Whether streaming guests get the weight of working ones.
    pub streamers_count_as_working: bool,
    /// Whether the guests want nearly all of the budget, with their lazily freed memory.
    pub is_tight: bool,
    /// Whether a cgroup limit is lower than the budget, so that the kernel does the evicting.
    pub kernel_enforces_limit: bool,
}

impl Shares {
    /// The most that a guest should hold, or `None` if the budget is not tight.
    pub fn ceiling(&self, claim: &Claim) -> Option<u64> {
        Some(claim.ceiling(self.level?, self.streamers_count_as_working))
    }

    /// What a guest could take on at once, if it were working.
    pub fn room(&self, claim: &Claim) -> u64 {
        let ceiling = self.ceiling(&Claim { activity: Activity::Working, ..*claim });
        ceiling.map_or(self.spare, |ceiling| ceiling.saturating_sub(claim.demand))
    }
}

/// Raises every guest's ceiling in proportion to weight until the budget is spent. What one guest does
/// not want goes to the others. Floors stand even if they alone exceed the budget.
///
/// `limit` is a cgroup limit above the guests. The kernel enforces that, so it needs no headroom.
pub fn share(budget: u64, limit: Option<u64>, claims: &[Claim]) -> Shares {
    let with_headroom = |bytes: u64| bytes - bytes / HEADROOM_DIVISOR;
    let limit = limit.filter(|&limit| limit <= budget);
    let aim = limit.unwrap_or(with_headroom(budget));
    let all =
        claims.iter().flat_map(|claim| [claim.demand, claim.lazy]).fold(0, u64::saturating_add);
    let is_tight = all > with_headroom(limit.unwrap_or(budget));
    // The less that a guest holds, the fewer of its refaults are activated. So of two alike that both overflow,
    // the one with the smaller weight would be classed as streaming, and would then lose even more.
    let streamers_count_as_working =
        claims.iter().any(|claim| claim.overflows && claim.activity == Activity::Working);
    let shares = Shares {
        level: None,
        spare: aim.saturating_sub(all),
        streamers_count_as_working,
        is_tight,
        kernel_enforces_limit: limit.is_some(),
    };
    let fits = |level| {
        let amounts = claims
            .iter()
            .map(|claim| claim.ceiling(level, streamers_count_as_working).min(claim.demand));
        amounts.fold(0, u64::saturating_add) <= aim
    };
    if fits(u64::MAX) {
        return shares;
    }
    let (mut low, mut high) = (0, aim + 1);
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if fits(middle) { &mut low } else { &mut high }) = middle;
    }
    Shares { level: Some(low), ..shares }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each claim is a floor, a demand, a weight and a activity. Amounts are in MiB.
    /// One that demands more than the budget overflows.
    fn ceilings<const N: usize>(
        budget: u64,
        claims: [(u64, u64, u32, Activity); N],
    ) -> [Option<u64>; N] {
        let claims = claims.map(|(floor, demand, weight, activity)| Claim {
            floor: floor * MIB,
            demand: demand * MIB,
            lazy: 0,
            weight,
            activity,
            overflows: demand > budget,
        });
        let shares = share(budget * MIB, None, &claims);
        claims.map(|claim| shares.ceiling(&claim).map(|bytes| (bytes + MIB / 2) / MIB))
    }

    use Activity::*;

    #[test]
    fn a_roomy_budget_sets_no_ceiling() {
        assert_eq!(ceilings(1000, [(0, 900, 1, Sleeping), (0, 50, 9, Working)]), [None; 2]);
    }

    #[test]
    fn what_a_small_guest_leaves_is_shared_by_weight() {
        let claims = [(0, 150, 100, Working), (0, 999, 1, Working), (0, 999, 3, Working)];
        assert_eq!(ceilings(1000, claims)[1..], [Some(200), Some(600)]);
    }

    #[test]
    fn sleepers_give_first_and_then_streamers() {
        let claims = [(0, 999, 1, Sleeping), (0, 999, 1, Streaming), (0, 700, 1, Working)];
        assert_eq!(ceilings(1000, claims), [Some(50), Some(200), Some(800)]);
    }

    #[test]
    fn guests_that_overflow_share_by_weight_even_if_only_one_passes_for_a_streamer() {
        let claims = [(0, 1200, 1, Streaming), (0, 1200, 3, Working)];
        assert_eq!(ceilings(1000, claims), [Some(238), Some(713)]);
    }

    #[test]
    fn floors_stand_even_above_the_budget() {
        assert_eq!(
            ceilings(100, [(80, 999, 1, Sleeping), (70, 999, 9, Working)]),
            [Some(80), Some(70)]
        );
    }
}
