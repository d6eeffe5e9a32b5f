//! The metrics of one guest.

use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;

use crate::encoder::{Value, family};
use crate::{Discards, Method, Skip, Source};

/// Host memory behind a guest's RAM, in bytes, as the host's kernel counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    /// In memory, lazily freed pages included.
    pub resident: u64,
    /// In memory, but the kernel may drop it at no cost.
    pub lazy_free: u64,
    /// In memory as huge pages.
    pub huge_pages: u64,
    /// In swap.
    pub swapped: u64,
}

/// What a guest says about its memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct GuestFigures {
    /// Unused.
    pub free: Option<u64>,
    /// Usable without swapping.
    pub available: Option<u64>,
    /// Page cache.
    pub cache: Option<u64>,
    /// How long ago the guest said so.
    pub age: Duration,
}

/// One guest at one moment. Amounts are in bytes, and `None` is unknown.
#[derive(Clone, Debug, Default)]
pub struct GuestSample {
    /// The guest's name, which becomes the `vm` label.
    pub name: String,
    /// The configured size.
    pub memory: u64,
    /// The host kernel's figures.
    pub residency: Option<Residency>,
    /// The guest's figures.
    pub figures: Option<GuestFigures>,
    /// What the balloon should hold.
    pub balloon_target: u64,
    /// What it holds.
    pub balloon_actual: u64,
    /// What it has read from its disks, if it has any.
    pub disk_reads: Option<u64>,
    /// The part of its RAM that is kept out of swap, because its kernel's code is there.
    pub locked: u64,
    /// What became of reported and ballooned memory.
    pub discards: Discards,
}

type Read = fn(&GuestSample) -> Option<Value>;

/// The families that have one series for each guest.
const SINGLE: &[(&str, &str, Read)] = &[
    ("ebb_guest_memory_bytes", "Configured size of the guest's RAM.", |guest| {
        Some(Value::Gauge(guest.memory))
    }),
    ("ebb_guest_resident_bytes", "Host memory behind guest RAM, lazily freed included.", |guest| {
        Some(Value::Gauge(guest.residency?.resident))
    }),
    (
        "ebb_guest_lazy_free_bytes",
        "Resident guest RAM that the host may drop at no cost.",
        |guest| Some(Value::Gauge(guest.residency?.lazy_free)),
    ),
    ("ebb_guest_huge_page_bytes", "Resident guest RAM that is backed by huge pages.", |guest| {
        Some(Value::Gauge(guest.residency?.huge_pages))
    }),
    ("ebb_guest_swapped_bytes", "Guest RAM in the host's swap.", |guest| {
        Some(Value::Gauge(guest.residency?.swapped))
    }),
    ("ebb_guest_free_bytes", "Memory that the guest says is unused.", |guest| {
        guest.figures?.free.map(Value::Gauge)
    }),
    (
        "ebb_guest_available_bytes",
        "Memory that the guest says it could use without swapping.",
        |guest| guest.figures?.available.map(Value::Gauge),
    ),
    ("ebb_guest_cache_bytes", "Memory that the guest says is page cache.", |guest| {
        guest.figures?.cache.map(Value::Gauge)
    }),
    ("ebb_guest_stats_age_seconds", "Time since the guest last gave statistics.", |guest| {
        Some(Value::Real(guest.figures?.age.as_secs_f64()))
    }),
    (
        "ebb_guest_locked_bytes",
        "Guest RAM that is kept out of swap, for its kernel's code.",
        |guest| Some(Value::Gauge(guest.locked)),
    ),
    ("ebb_guest_disk_read_bytes", "What the guest has read from its disks.", |guest| {
        guest.disk_reads.map(Value::Counter)
    }),
    ("ebb_balloon_target_bytes", "Memory that the balloon is asked to hold.", |guest| {
        Some(Value::Gauge(guest.balloon_target))
    }),
    ("ebb_balloon_actual_bytes", "Memory that the balloon holds.", |guest| {
        Some(Value::Gauge(guest.balloon_actual))
    }),
    ("ebb_reported_bytes", "Memory that the guest has reported free.", |guest| {
        Some(Value::Counter(guest.discards.reported()))
    }),
    ("ebb_discard_duration_seconds", "Time that the host's kernel took over a discard.", |guest| {
        let (sum, buckets) = (guest.discards.time.as_secs_f64(), guest.discards.duration_buckets());
        Some(Value::Histogram { sum, buckets })
    }),
];

#[derive(Debug)]
pub(crate) struct Guests(pub Vec<GuestSample>);

impl Collector for Guests {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        Self::write(&self.0, encoder)
    }
}

impl Guests {
    pub fn write(guests: &[GuestSample], mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let guests = || guests.iter().map(|guest| (("vm", guest.name.as_str()), guest));
        for (name, help, read) in SINGLE {
            let series = guests().filter_map(|(vm, guest)| Some((vec![vm], read(guest)?)));
            family(&mut encoder, name, help, series)?;
        }

        let discarded = guests().flat_map(|(vm, guest)| {
            Source::ALL.iter().flat_map(move |&(source, source_label)| {
                Method::ALL.iter().map(move |&(method, advice)| {
                    let bytes = guest.discards.discarded(source, method);
                    (vec![vm, ("source", source_label), ("advice", advice)], Value::Counter(bytes))
                })
            })
        });
        let help = "Resident guest RAM that has been given back to the host.";
        family(&mut encoder, "ebb_discarded_bytes", help, discarded)?;

        let skipped = guests().flat_map(|(vm, guest)| {
            Skip::ALL.iter().map(move |&(reason, label)| {
                (vec![vm, ("reason", label)], Value::Counter(guest.discards.skipped(reason)))
            })
        });
        let help = "Reported or ballooned memory that freed nothing on the host.";
        family(&mut encoder, "ebb_discard_skipped_bytes", help, skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(guests: Vec<GuestSample>) -> String {
        crate::encode(guests, crate::Format::OpenMetrics)
    }

    #[test]
    fn unknown_values_are_left_out() {
        let figures = Some(GuestFigures { free: Some(5), ..GuestFigures::default() });
        let text =
            encode(vec![GuestSample { name: "a".into(), figures, ..GuestSample::default() }]);
        assert!(text.contains("ebb_guest_free_bytes{vm=\"a\"} 5\n"), "{text}");
        assert!(!text.contains("ebb_guest_cache_bytes") && !text.contains("ebb_guest_resident"));
    }

    #[test]
    fn odd_names_and_absurd_figures_do_not_break_the_page() {
        let figures = Some(GuestFigures { free: Some(u64::MAX), ..GuestFigures::default() });
        let name = "a\"b\\c\n".into();
        let text = encode(vec![GuestSample { name, figures, ..GuestSample::default() }]);
        let line = format!(r#"ebb_guest_free_bytes{{vm="a\"b\\c\n"}} {}"#, i64::MAX);
        assert!(text.lines().any(|other| other == line), "{text}");
    }
}
