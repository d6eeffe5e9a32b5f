//! Running totals of what became of the memory that a guest gave up.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

macro_rules! label {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            pub(crate) const ALL: &[(Self, &str)] = &[$((Self::$variant, $text),)*];
        }
    };
}

label! {
    /// How the guest gave the memory up.
    Source {
        /// Free page reporting.
        Report = "report",
        /// Inflating the balloon.
        Balloon = "balloon",
    }
}

label! {
    /// How the memory went back to the host.
    Method {
        /// At once, with `MADV_DONTNEED`.
        DontNeed = "dontneed",
        /// Lazily, with `MADV_FREE`.
        Free = "free",
        /// At once, by punching a hole in the backing file.
        Remove = "remove",
    }
}

label! {
    /// Why memory that the guest named freed nothing on the host.
    Skip {
        /// A reported page was not in the host's memory to begin with.
        NotResident = "not_resident",
        /// It was not a whole page of the guest's RAM.
        Invalid = "invalid",
        /// It was named twice.
        Duplicate = "duplicate",
        /// It was only a part of a hugetlb page.
        PartialHugePage = "partial_huge_page",
        /// The guest wants its poison value kept.
        Poisoned = "poisoned",
        /// The host's kernel refused.
        Failed = "failed",
    }
}

/// Upper bounds, in seconds.
const DURATION_BUCKETS: [f64; 7] = [1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, f64::INFINITY];

/// The totals for one guest. They stop at their maximum, however much a guest claims to report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "ByLabel", into = "ByLabel")]
pub struct Discards {
    reported: u64,
    discarded: [[u64; Method::ALL.len()]; Source::ALL.len()],
    skipped: [u64; Skip::ALL.len()],
    durations: [u64; DURATION_BUCKETS.len()],
    pub(crate) time: Duration,
}

impl Discards {
    /// Counts bytes that the guest reported free.
    pub fn add_reported(&mut self, bytes: u64) {
        self.reported = self.reported.saturating_add(bytes);
    }

    /// Counts one discard, and the resident bytes that it covered.
    pub fn add_discarded(&mut self, source: Source, method: Method, bytes: u64, took: Duration) {
        let total = &mut self.discarded[source as usize][method as usize];
        *total = total.saturating_add(bytes);
        self.durations[DURATION_BUCKETS.partition_point(|&bound| bound < took.as_secs_f64())] += 1;
        self.time += took;
    }

    /// Counts bytes that freed nothing.
    pub fn add_skipped(&mut self, reason: Skip, bytes: u64) {
        let total = &mut self.skipped[reason as usize];
        *total = total.saturating_add(bytes);
    }

    /// Bytes that the guest reported free.
    pub fn reported(&self) -> u64 {
        self.reported
    }

    /// Resident bytes that were given back.
    pub fn discarded(&self, source: Source, method: Method) -> u64 {
        self.discarded[source as usize][method as usize]
    }

    /// Bytes that freed nothing.
    pub fn skipped(&self, reason: Skip) -> u64 {
        self.skipped[reason as usize]
    }

    /// The number of discards.
    pub fn calls(&self) -> u64 {
        self.durations.iter().sum()
    }

    pub(crate) fn duration_buckets(&self) -> Vec<(f64, u64)> {
        DURATION_BUCKETS.into_iter().zip(self.durations).collect()
    }
}

/// The totals as JSON. They go by label, since the service may be newer than a running monitor.
#[derive(Serialize, Deserialize)]
struct ByLabel {
    reported_bytes: u64,
    discarded_bytes: BTreeMap<String, Labelled>,
    skipped_bytes: Labelled,
    calls_by_duration: [u64; DURATION_BUCKETS.len()],
    duration_us: u64,
}

type Labelled = BTreeMap<String, u64>;

impl From<Discards> for ByLabel {
    fn from(totals: Discards) -> Self {
        fn labelled<T>(labels: &[(T, &str)], values: &[u64]) -> Labelled {
            labels.iter().zip(values).map(|((_, label), &value)| ((*label).into(), value)).collect()
        }
        let sources = Source::ALL.iter().zip(&totals.discarded);
        Self {
            reported_bytes: totals.reported,
            discarded_bytes: sources
                .map(|(&(_, label), values)| (label.into(), labelled(Method::ALL, values)))
                .collect(),
            skipped_bytes: labelled(Skip::ALL, &totals.skipped),
            calls_by_duration: totals.durations,
            duration_us: totals.time.as_micros().try_into().unwrap_or(u64::MAX),
        }
    }
}

impl From<ByLabel> for Discards {
    fn from(json: ByLabel) -> Self {
        let discarded = |source: usize, method: usize| {
            json.discarded_bytes.get(Source::ALL[source].1)?.get(Method::ALL[method].1).copied()
        };
        Self {
            reported: json.reported_bytes,
            discarded: from_fn(|source| from_fn(|method| discarded(source, method).unwrap_or(0))),
            skipped: from_fn(|reason| {
                json.skipped_bytes.get(Skip::ALL[reason].1).copied().unwrap_or(0)
            }),
            // A histogram adds these up.
            durations: json.calls_by_duration.map(|calls| calls.min(u64::MAX >> 4)),
            time: Duration::from_micros(json.duration_us),
        }
    }
}
