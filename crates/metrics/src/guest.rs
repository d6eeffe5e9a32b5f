//! The metrics of one guest.

use std::fmt;

use ebb_api::{Pod, Status};
use ebb_memory::{Discards, Method, Skip, Source};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use strum::VariantArray;

use crate::encoder::{Family, Value, family, per_guest};

/// The families that have one series for each guest.
const SINGLE: &[Family<Status>] = &[
    ("ebb_guest_memory_bytes", "Configured size of the guest's RAM.", |guest| {
        Some(Value::Gauge(guest.memory_bytes))
    }),
    ("ebb_guest_resident_bytes", "Host memory behind guest RAM, lazily freed included.", |guest| {
        Some(Value::Gauge(guest.resident_bytes?))
    }),
    (
        "ebb_guest_lazy_free_bytes",
        "Resident guest RAM that the host may drop at no cost.",
        |guest| Some(Value::Gauge(guest.lazy_free_bytes?)),
    ),
    ("ebb_guest_huge_page_bytes", "Resident guest RAM that is backed by huge pages.", |guest| {
        Some(Value::Gauge(guest.huge_page_bytes?))
    }),
    ("ebb_guest_swapped_bytes", "Guest RAM in the host's swap.", |guest| {
        Some(Value::Gauge(guest.swapped_bytes?))
    }),
    ("ebb_guest_free_bytes", "Memory that the guest says is unused.", |guest| {
        guest.statistics?.free_bytes.map(Value::Gauge)
    }),
    (
        "ebb_guest_available_bytes",
        "Memory that the guest says it could use without swapping.",
        |guest| guest.statistics?.available_bytes.map(Value::Gauge),
    ),
    ("ebb_guest_cache_bytes", "Memory that the guest says is page cache.", |guest| {
        guest.statistics?.cache_bytes.map(Value::Gauge)
    }),
    ("ebb_guest_stats_age_seconds", "Time since the guest last gave statistics.", |guest| {
        Some(Value::Real(guest.statistics?.age().as_secs_f64()))
    }),
    (
        "ebb_guest_locked_bytes",
        "Guest RAM that is kept out of swap, for its kernel's code.",
        |guest| Some(Value::Gauge(guest.locked_bytes)),
    ),
    ("ebb_guest_disk_read_bytes", "What the guest has read from its disks.", |guest| {
        guest.disk_read_bytes.map(Value::Counter)
    }),
    (
        "ebb_guest_disk_full",
        "1 while a disk of the guest is waiting for room on the host.",
        |guest| Some(Value::Gauge(guest.disk_full?.into())),
    ),
    ("ebb_guest_paged_out_bytes", "Guest RAM that parks have moved to swap.", |guest| {
        Some(Value::Counter(guest.paging.paged_out_bytes))
    }),
    (
        "ebb_guest_fetched_bytes",
        "Guest RAM that was fetched from swap ahead of its faults.",
        |guest| Some(Value::Counter(guest.paging.fetched_bytes)),
    ),
    ("ebb_balloon_target_bytes", "Memory that the balloon is asked to hold.", |guest| {
        Some(Value::Gauge(guest.balloon.target_bytes))
    }),
    ("ebb_balloon_actual_bytes", "Memory that the balloon holds.", |guest| {
        Some(Value::Gauge(guest.balloon.actual_bytes))
    }),
    ("ebb_reported_bytes", "Memory that the guest has reported free.", |guest| {
        Some(Value::Counter(discards(guest)?.reported()))
    }),
    ("ebb_discard_duration_seconds", "Time that the host's kernel took over a discard.", |guest| {
        let discards = discards(guest)?;
        let sum = discards.time().as_secs_f64();
        let buckets = discards.duration_buckets();
        Some(Value::Histogram { sum, buckets })
    }),
];

/// The guest's counters of discards, which only ebb's own VMM keeps.
fn discards(guest: &Status) -> Option<&Discards> {
    guest.managed.is_none().then_some(&guest.discards)
}

#[derive(Debug)]
pub(crate) struct Guest(pub Status);

impl Collector for Guest {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        write(&[(&self.0.name, &self.0)], encoder)
    }
}

/// Writes the families of some guests, each with its `vm` label.
pub(crate) fn write(guests: &[(&str, &Status)], mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
    per_guest(&mut encoder, SINGLE, guests.iter().copied())?;

    let guests = || guests.iter().map(|&(name, guest)| (("vm", name), guest));
    let info = guests().map(|(vm, guest)| (vec![vm, ("vmm", guest.vmm())], Value::Gauge(1)));
    let help = "1, with the VMM that runs the guest as a label.";
    family(&mut encoder, "ebb_guest_info", help, info)?;

    let pods = guests().filter_map(|(vm, guest)| {
        let Pod { namespace, name } = guest.pod.as_ref()?;
        Some((vec![vm, ("namespace", namespace), ("pod", name)], Value::Gauge(1)))
    });
    let help = "1, with the pod that the guest runs as labels.";
    family(&mut encoder, "ebb_guest_pod_info", help, pods)?;

    let guests = || guests().filter(|(_, guest)| discards(guest).is_some());
    let discarded = guests().flat_map(|(vm, guest)| {
        Source::VARIANTS.iter().flat_map(move |&source| {
            Method::VARIANTS.iter().map(move |&method| {
                let bytes = guest.discards.discarded(source, method);
                (
                    vec![vm, ("source", source.into()), ("advice", method.into())],
                    Value::Counter(bytes),
                )
            })
        })
    });
    let help = "Resident guest RAM that has been given back to the host.";
    family(&mut encoder, "ebb_discarded_bytes", help, discarded)?;

    let skipped = guests().flat_map(|(vm, guest)| {
        Skip::VARIANTS.iter().map(move |&reason| {
            (vec![vm, ("reason", reason.into())], Value::Counter(guest.discards.skipped(reason)))
        })
    });
    let help = "Reported or ballooned memory that freed nothing on the host.";
    family(&mut encoder, "ebb_discard_skipped_bytes", help, skipped)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    /// The page of a guest whose only known figure is its free memory.
    fn encode(name: &str, free_bytes: u64) -> String {
        let status = json!({
            "name": name, "pid": 1, "state": "Running", "uptime_seconds": 0, "cpus": 1, "memory_bytes": 0,
            "locked_bytes": 0, "min_memory_bytes": 0, "weight": 1, "protected_bytes": 0,
            "saving": false, "flushing": false, "api_cpu_ms": 0, "images": [], "has_init": false,
            "paging": ebb_api::PagingStatus::default(),
            "discards": ebb_memory::Discards::default(),
            "balloon": { "operator_bytes": 0, "target_bytes": 0, "actual_bytes": 0 },
            "statistics": { "age_ms": 0, "free_bytes": free_bytes },
        });
        crate::encode_guest(serde_json::from_value(status).unwrap(), crate::Format::OpenMetrics)
    }

    #[test]
    fn unknown_values_are_left_out() {
        let text = encode("a", 5);
        assert!(text.contains("ebb_guest_free_bytes{vm=\"a\"} 5\n"), "{text}");
        assert!(!text.contains("ebb_guest_cache_bytes") && !text.contains("ebb_guest_resident"));
    }

    #[test]
    fn odd_names_and_absurd_figures_do_not_break_the_page() {
        let text = encode("a\"b\\c\n", u64::MAX);
        let line = format!(r#"ebb_guest_free_bytes{{vm="a\"b\\c\n"}} {}"#, i64::MAX);
        assert!(text.lines().any(|other| other == line), "{text}");
    }
}
