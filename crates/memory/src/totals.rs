//! Counters for the memory that a guest has reported free or put in the balloon.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// How the guest gave the memory up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    /// Free page reporting.
    Report,
    /// Inflating the balloon.
    Balloon,
}

/// How the memory went back to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Method {
    /// At once, with `MADV_DONTNEED`.
    DontNeed,
    /// Lazily, with `MADV_FREE`.
    Free,
    /// At once, by punching a hole in the backing file.
    Remove,
}

/// Why memory that the guest gave up freed nothing on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Skip {
    /// A reported page was not resident to begin with.
    NotResident,
    /// The range was not a whole page of the guest's RAM.
    Invalid,
    /// The same page was reported or inflated twice.
    Duplicate,
    /// The range was only a part of a hugetlb page.
    PartialHugePage,
    /// The page must keep the guest's poison value.
    Poisoned,
    /// The discard system call failed.
    Failed,
}

/// The upper bounds of the buckets in the histogram of discard times, in seconds.
const DURATION_BUCKETS: [f64; 7] = [1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, f64::INFINITY];

/// The counters for one guest. Byte counts saturate, so a guest's reports cannot overflow them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "ByLabel", into = "ByLabel")]
pub struct Discards {
    reported: u64,
    discarded: [[u64; Method::VARIANTS.len()]; Source::VARIANTS.len()],
    skipped: [u64; Skip::VARIANTS.len()],
    durations: [u64; DURATION_BUCKETS.len()],
    time: Duration,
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

    /// Bytes that the guest gave up, but that freed nothing for this reason.
    pub fn skipped(&self, reason: Skip) -> u64 {
        self.skipped[reason as usize]
    }

    /// The number of discards.
    pub fn calls(&self) -> u64 {
        self.durations.iter().sum()
    }

    /// The time that all discards took together.
    pub fn time(&self) -> Duration {
        self.time
    }

    /// The histogram of discard times: each bucket's upper bound in seconds, and its count.
    pub fn duration_buckets(&self) -> Vec<(f64, u64)> {
        DURATION_BUCKETS.into_iter().zip(self.durations).collect()
    }
}

/// The JSON form of the counters, in which they are keyed by their metric labels. A missing label
/// reads as 0, and an unknown one is ignored.
#[derive(Serialize, Deserialize)]
struct ByLabel {
    reported_bytes: u64,
    discarded_bytes: BTreeMap<String, Labelled>,
    skipped_bytes: Labelled,
    calls_by_duration: [u64; DURATION_BUCKETS.len()],
    duration_us: u64,
}

type Labelled = BTreeMap<String, u64>;

fn to_labelled<T: VariantArray + Copy + Into<&'static str>>(values: &[u64]) -> Labelled {
    T::VARIANTS
        .iter()
        .zip(values)
        .map(|(&variant, &value)| (variant.into().to_owned(), value))
        .collect()
}

fn from_labelled<T: VariantArray + Copy + Into<&'static str>, const N: usize>(
    values: Option<&Labelled>,
) -> [u64; N] {
    from_fn(|index| {
        values.and_then(|values| values.get(T::VARIANTS[index].into())).copied().unwrap_or(0)
    })
}

impl From<Discards> for ByLabel {
    fn from(totals: Discards) -> Self {
        let sources = Source::VARIANTS.iter().zip(&totals.discarded);
        Self {
            reported_bytes: totals.reported,
            discarded_bytes: sources
                .map(|(source, values)| {
                    (<&str>::from(source).into(), to_labelled::<Method>(values))
                })
                .collect(),
            skipped_bytes: to_labelled::<Skip>(&totals.skipped),
            calls_by_duration: totals.durations,
            duration_us: totals.time.as_micros().try_into().unwrap_or(u64::MAX),
        }
    }
}

impl From<ByLabel> for Discards {
    fn from(json: ByLabel) -> Self {
        let of_source =
            |index: usize| json.discarded_bytes.get(<&str>::from(Source::VARIANTS[index]));
        Self {
            reported: json.reported_bytes,
            discarded: from_fn(|source| from_labelled::<Method, _>(of_source(source))),
            skipped: from_labelled::<Skip, _>(Some(&json.skipped_bytes)),
            // A histogram adds these up, and the sum must not overflow.
            durations: json.calls_by_duration.map(|calls| calls.min(u64::MAX >> 4)),
            time: Duration::from_micros(json.duration_us),
        }
    }
}
