//! Dividing a tight budget by weight.

/// A guest's claim on the budget.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    /// What the guest gets however small the budget is.
    pub floor: u64,
    /// What the guest would hold if nothing were taken from it.
    pub demand: u64,
    pub weight: u64,
}

impl Claim {
    /// The guest's share, when each unit of weight gets `level` bytes.
    pub fn ceiling(&self, level: u64) -> u64 {
        level.saturating_mul(self.weight).max(self.floor)
    }
}

/// Finds the bytes for each unit of weight at which the claims use up `total`, or returns `None` if
/// every demand fits. What one guest does not want goes to the others. Each guest keeps its floor
/// even if the floors alone exceed the total.
pub(super) fn level(total: u64, claims: &[Claim]) -> Option<u64> {
    let fits = |level| {
        claims.iter().map(|claim| claim.ceiling(level).min(claim.demand)).sum::<u64>() <= total
    };
    if fits(u64::MAX) {
        return None;
    }
    let mut low = 0;
    let mut high = total + 1;
    while high - low > 1 {
        let middle = low.midpoint(high);
        if fits(middle) {
            low = middle;
        } else {
            high = middle;
        }
    }
    Some(low)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each claim is a floor, a demand and a weight.
    fn ceilings<const N: usize>(total: u64, claims: [(u64, u64, u64); N]) -> Option<[u64; N]> {
        let claims = claims.map(|(floor, demand, weight)| Claim { floor, demand, weight });
        level(total, &claims).map(|level| claims.map(|claim| claim.ceiling(level)))
    }

    #[test]
    fn a_roomy_budget_sets_no_ceiling() {
        assert_eq!(ceilings(1000, [(0, 900, 1), (0, 100, 9)]), None);
    }

    #[test]
    fn what_a_small_guest_leaves_is_shared_by_weight() {
        assert_eq!(
            ceilings(1000, [(0, 200, 100), (0, 999, 1), (0, 999, 3)]).unwrap()[1..],
            [200, 600]
        );
    }

    #[test]
    fn floors_stand_even_above_the_budget() {
        assert_eq!(ceilings(100, [(80, 999, 1), (70, 999, 9)]), Some([80, 70]));
    }
}
