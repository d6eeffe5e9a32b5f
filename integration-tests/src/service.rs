//! `ebb host`, and the cgroups of its guests.

use std::fs;
use std::path::{Path, PathBuf};

use ebb_reclaim::{Action, Reason};

use crate::api::Api;
use crate::process::Running;
use crate::product::ebb;
use crate::{MIB, TIMEOUT, eventually, eventually_within, number_after};

/// The flag with which a service takes all that it can from idle guests.
pub const RECLAIM_IDLE: &str = "--reclaim-idle 30s";

/// A running `ebb host`, for the guests that this thread starts.
pub struct Service {
    /// The service's process.
    pub process: Running,
}

impl Service {
    /// Starts the service with these space-separated flags, and waits until it watches the guests.
    #[track_caller]
    pub fn start(flags: &str) -> Self {
        let process = Running::start(&mut ebb(&format!("host {flags}")));
        process.expect_log("watching the guests");
        Self { process }
    }

    /// Returns the service's page of metrics.
    #[track_caller]
    pub fn scrape(&self) -> String {
        let page = Api::of("_host").fetch("/metrics");
        page.unwrap_or_else(|| panic!("the service does not answer:\n{}", self.process.log()))
    }

    /// Returns a function that reads a metric which has no labels. Unlike [`Self::scrape`], the
    /// function works on any thread.
    pub fn reader_of(&self, metric: &str) -> impl Fn() -> Option<f64> + Sync + use<> {
        let api = Api::of("_host");
        let prefix = format!("{metric} ");
        move || {
            api.fetch("/metrics")?.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
        }
    }

    /// The labels and the value of each series of a metric. This waits for the metric, so that one
    /// which is missing or misspelt fails the test, and does not count as 0.
    #[track_caller]
    fn series(&self, metric: &str) -> Vec<(String, f64)> {
        let read = || {
            let page = self.scrape();
            let series =
                page.lines().filter_map(|line| line.strip_prefix(metric)?.rsplit_once(' '));
            let series = series.filter(|(labels, _)| labels.is_empty() || labels.starts_with('{'));
            series
                .map(|(labels, value)| (labels.to_owned(), value.parse().unwrap()))
                .collect::<Vec<_>>()
        };
        eventually(metric, read, |series| !series.is_empty())
    }

    /// The sum of the series of a metric whose labels contain `labels`. This waits until there is
    /// one.
    #[track_caller]
    pub fn sum(&self, metric: &str, labels: &str) -> f64 {
        let read = || {
            self.series(metric)
                .into_iter()
                .filter(|(found, _)| found.contains(labels))
                .map(|(_, value)| value)
                .reduce(|one, other| one + other)
        };
        eventually(&format!("{metric} with {labels}"), read, Option::is_some).unwrap()
    }

    /// How often the service has decided on an action.
    #[track_caller]
    pub fn count(&self, action: Action) -> f64 {
        self.decisions(&format!("action=\"{}\"", <&str>::from(action)))
    }

    /// How often the service has decided on an action for one reason.
    #[track_caller]
    pub fn count_for(&self, action: Action, reason: Reason) -> f64 {
        self.decisions(&format!(
            "action=\"{}\",reason=\"{}\"",
            <&str>::from(action),
            <&str>::from(reason)
        ))
    }

    /// Whether the service has started a trim of page cache, and has finished more trims than it
    /// has started of free pages alone.
    #[track_caller]
    pub fn has_trimmed(&self) -> bool {
        let ended = self.count_for(Action::Release, Reason::Done);
        let deep = self.count(Action::Trim);
        deep > 0.0 && ended > self.count(Action::TrimFree)
    }

    /// Counts the decisions whose labels contain `labels`. A decision that has never been made has
    /// no series, and counts as 0.
    #[track_caller]
    fn decisions(&self, labels: &str) -> f64 {
        let series = self.series("ebb_reclaim_actions_total").into_iter();
        series.filter(|(found, _)| found.contains(labels)).map(|(_, value)| value).sum()
    }

    /// Waits for a condition, and shows the service's log if it never holds.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let read = || {
            std::thread::sleep(std::time::Duration::from_millis(150));
            (holds(), Text(self.process.log()))
        };
        eventually_within(TIMEOUT, what, read, |(holds, _)| *holds);
    }
}

/// Text that `Debug` prints as it is, so that a log in a panic's message keeps its line breaks.
struct Text(String);

impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\n{}", self.0)
    }
}

/// The kernel's figures for a cgroup.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// The cgroup that `ebb run --cgroup PARENT` makes for the guest `name`.
    pub fn of(parent: &Path, name: &str) -> Self {
        Self(parent.join(format!("{name}.ebb")))
    }

    /// A file's text, without its last newline.
    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        let path = self.0.join(file);
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        text.trim_end().into()
    }

    /// The number in a file.
    #[track_caller]
    pub fn amount(&self, file: &str) -> u64 {
        self.read(file).parse().unwrap()
    }

    /// A counter of `memory.stat`.
    #[track_caller]
    pub fn stat(&self, key: &str) -> u64 {
        number_after(&format!("\n{}", self.read("memory.stat")), &format!("\n{key} "))
    }

    /// The seconds for which some task of the cgroup has stalled on memory, according to PSI.
    #[track_caller]
    pub fn stall(&self) -> f64 {
        number_after::<f64>(&self.read("memory.pressure"), "total=") / 1e6
    }

    /// Reclaims from the cgroup until its anonymous memory stops shrinking.
    pub fn evict_all(&self) {
        // The classic LRU spends whole passes on ageing pages, and frees none in those.
        let mut least = u64::MAX;
        let mut dry_passes = 0;
        while dry_passes < 8 {
            // The write always fails, since the cgroup has less than this to reclaim.
            drop(fs::write(self.0.join("memory.reclaim"), "64G"));
            // Reading `memory.stat` also flushes the counters by which the kernel ages pages.
            let held = self.stat("anon");
            dry_passes = if held + MIB < least { 0 } else { dry_passes + 1 };
            least = least.min(held);
        }
    }
}
