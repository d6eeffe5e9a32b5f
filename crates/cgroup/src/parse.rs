//! Parsers for cgroup and PSI files. A missing or malformed value is `None`, never 0.

use std::time::Duration;

/// The `workingset_*_anon` counters, which count refaults of evicted anonymous pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workingset {
    /// All refaults.
    pub refaults: u64,
    /// Refaults that came soon enough for the page to be activated.
    pub activations: u64,
    /// Refaults of pages that were active before their eviction.
    pub restores: u64,
}

/// The value in a file whose lines are `KEY VALUE`.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))?.parse().ok()
}

/// Parses `memory.stat` or `/proc/vmstat`. Linux has these counters from 5.9.
pub fn workingset(text: &str) -> Option<Workingset> {
    Some(Workingset {
        refaults: keyed(text, "workingset_refault_anon")?,
        activations: keyed(text, "workingset_activate_anon")?,
        restores: keyed(text, "workingset_restore_anon")?,
    })
}

/// Parses the `some` total of a PSI file: the time for which at least one task was stalled.
pub fn stall(text: &str) -> Option<Duration> {
    let fields = text.lines().find_map(|line| line.strip_prefix("some "))?;
    let total = fields.split(' ').find_map(|field| field.strip_prefix("total="))?;
    total.parse().ok().map(Duration::from_micros)
}

/// Parses a file such as `memory.max`. The word `max` becomes `u64::MAX`.
pub fn amount(text: &str) -> Option<u64> {
    match text.trim() {
        "max" => Some(u64::MAX),
        number => number.parse().ok(),
    }
}

/// Parses `/proc/PID/cgroup` into a path relative to the root, or `None` for a cgroup outside our
/// namespace.
pub fn membership(text: &str) -> Option<&str> {
    let path = text.lines().find_map(|line| line.strip_prefix("0::/"))?;
    (!path.starts_with('/') && path.split('/').all(|part| part != "..")).then_some(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_matched_whole() {
        let text = "anon_thp 4\nanon 7\nworkingset_refault_anon 3\n";
        assert_eq!((keyed(text, "anon"), keyed(text, "thp")), (Some(7), None));
        assert_eq!(workingset(text), None);
    }

    #[test]
    fn a_stall_is_that_of_some_tasks() {
        let text = "full avg10=0.00 total=5\nsome avg10=1.50 avg60=0.00 avg300=0.00 total=1200\n";
        assert_eq!(stall(text), Some(Duration::from_micros(1200)));
        assert_eq!(stall("some total=-1"), None);
    }

    #[test]
    fn a_membership_never_leads_out_of_the_root() {
        assert_eq!(membership("4:memory:/old\n0::/ebb.slice/a.ebb\n"), Some("ebb.slice/a.ebb"));
        assert_eq!(["0::/../x", "0:://etc", "4:memory:/old"].map(membership), [None; 3]);
    }
}
