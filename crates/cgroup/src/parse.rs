//! The text of cgroup and PSI files. What is missing or malformed is unknown, and never 0.

use std::time::Duration;

/// Counts of anonymous pages that came back after they were evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workingset {
    /// All of them.
    pub refaults: u64,
    /// Those that came back soon enough to be activated.
    pub activations: u64,
    /// Those that had been active before.
    pub restores: u64,
}

/// The value in a file whose lines are `KEY VALUE`.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))?.parse().ok()
}

/// From `memory.stat` or `/proc/vmstat`. Linux has these counters from 5.9.
pub fn workingset(text: &str) -> Option<Workingset> {
    Some(Workingset {
        refaults: keyed(text, "workingset_refault_anon")?,
        activations: keyed(text, "workingset_activate_anon")?,
        restores: keyed(text, "workingset_restore_anon")?,
    })
}

/// From a PSI file: how long at least one task has been stalled, in all.
pub fn stall(text: &str) -> Option<Duration> {
    let fields = text.lines().find_map(|line| line.strip_prefix("some "))?;
    let total = fields.split(' ').find_map(|field| field.strip_prefix("total="))?;
    total.parse().ok().map(Duration::from_micros)
}

/// From a file such as `memory.max`, in which `max` is `u64::MAX`.
pub fn amount(text: &str) -> Option<u64> {
    match text.trim() {
        "max" => Some(u64::MAX),
        number => number.parse().ok(),
    }
}

/// From `/proc/PID/cgroup`: the path below the root. A cgroup outside our namespace has none.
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
