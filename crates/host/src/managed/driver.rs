//! Which of a balloon's features the guest's driver uses. A VMM's settings say only what the device
//! offers.
//!
//! The Windows driver gives statistics, but accepts neither deflate-on-OOM nor free page reporting.
//! A trim would leave such a guest with no way to get its memory back when it runs short.

use ebb_stats::GuestStats;

/// libvirt rounds each figure down to a KiB.
const ROUNDING: u64 = 2048;

/// A balloon's optional features, other than statistics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Features {
    pub reporting: bool,
    pub deflate_on_oom: bool,
}

impl Features {
    /// Infers from its statistics which of the `offered` features a driver uses, for a VMM that
    /// does not say. Linux accepts all that it is offered, and Windows none.
    pub fn inferred(offered: Self, statistics: Option<GuestStats>) -> Self {
        if statistics.is_none_or(|statistics| may_be_linux(&statistics)) {
            offered
        } else {
            Self::default()
        }
    }
}

/// Linux has given its available memory since 4.6. The Windows driver either leaves that out, or
/// gives its free memory plus exactly half of its cache. Linux's figure comes from several others,
/// and matches that only by chance.
fn may_be_linux(statistics: &GuestStats) -> bool {
    let Some(available) = statistics.available_bytes else { return false };
    let as_on_windows = |(free, cache): (u64, u64)| free.saturating_add(cache / 2);
    let on_windows = statistics.free_bytes.zip(statistics.cache_bytes).map(as_on_windows);
    on_windows.is_none_or(|on_windows| on_windows.abs_diff(available) >= ROUNDING)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Features = Features { reporting: true, deflate_on_oom: true };

    fn inferred(free_kib: u64, cache_kib: u64, available_kib: Option<u64>) -> Features {
        let statistics = GuestStats {
            free_bytes: Some(free_kib << 10),
            cache_bytes: Some(cache_kib << 10),
            available_bytes: available_kib.map(|kib| kib << 10),
            ..GuestStats::default()
        };
        Features::inferred(ALL, Some(statistics))
    }

    #[test]
    fn windows_is_known_by_its_figures_even_when_they_are_rounded_or_incomplete() {
        assert_eq!(inferred(500_000, 80_004, Some(540_002)), Features::default());
        assert_eq!(inferred(500_000, 80_003, Some(540_001)), Features::default());
        assert_eq!(inferred(500_000, 0, Some(500_000)), Features::default());
        assert_eq!(inferred(500_000, 80_004, None), Features::default());
    }

    #[test]
    fn figures_that_are_a_page_away_from_those_of_windows_keep_the_features() {
        assert_eq!(inferred(500_000, 80_000, Some(540_004)), ALL);
        assert_eq!(inferred(500_000, 80_000, Some(539_996)), ALL);
    }
}
