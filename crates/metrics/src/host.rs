//! The metrics that only the host service has.

use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;

use crate::GuestSample;
use crate::encoder::{Value, family};
use crate::guest::Guests;

/// What the service has measured of one guest, and done to it. `None` is unknown.
#[derive(Clone, Debug, Default)]
pub struct PolicySample {
    /// The guest's name.
    pub name: String,
    /// Whether its monitor answered the last request.
    pub is_up: bool,
    /// Refaults, activations and restores of anonymous pages in its cgroup.
    pub workingset: Option<[u64; 3]>,
    /// Its cgroup's memory stalls.
    pub stall: Option<Duration>,
    /// Its process's major faults.
    pub major_faults: u64,
    /// The estimate of its working set.
    pub working_set: u64,
    /// Its share of a tight budget.
    pub ceiling: Option<u64>,
    /// The lease on its `memory.low`.
    pub protected: u64,
    /// How far its balloon fell short.
    pub shortfall: u64,
    /// Decisions, by action and reason.
    pub actions: Vec<(&'static str, &'static str, u64)>,
    /// Host memory that each action has freed.
    pub reclaimed: Vec<(&'static str, u64)>,
}

/// A host at one moment. Amounts are in bytes.
#[derive(Clone, Debug, Default)]
pub struct HostSample {
    /// What its guests may hold together.
    pub budget: u64,
    /// What they hold.
    pub resident: u64,
    /// The sum of their minimums.
    pub minimums: u64,
    /// The sum of their sizes.
    pub configured: u64,
    /// Its memory, or the limit that its guests share if that is lower.
    pub memory: u64,
    /// The size of its swap.
    pub swap: u64,
    /// What is free of that.
    pub swap_free: u64,
    /// Whether the service only reports.
    pub is_dry_run: bool,
    /// What each monitor says.
    pub guests: Vec<GuestSample>,
    /// What the service says of each.
    pub policies: Vec<PolicySample>,
}

type Family<T> = (&'static str, &'static str, fn(&T) -> Option<Value>);

const HOST: &[Family<HostSample>] = &[
    ("ebb_host_budget_bytes", "Memory that the guests may hold together.", |host| {
        Some(Value::Gauge(host.budget))
    }),
    ("ebb_host_resident_bytes", "Memory that the guests and their monitors hold.", |host| {
        Some(Value::Gauge(host.resident))
    }),
    ("ebb_host_minimum_bytes", "Sum of the guests' minimums.", |host| {
        Some(Value::Gauge(host.minimums))
    }),
    (
        "ebb_host_memory_bytes",
        "The host's memory, or a lower limit that all its guests are under.",
        |host| Some(Value::Gauge(host.memory)),
    ),
    ("ebb_host_overcommit_ratio", "Sum of the guests' sizes, over the host's memory.", |host| {
        (host.memory > 0).then(|| Value::Real(host.configured as f64 / host.memory as f64))
    }),
    ("ebb_host_swap_bytes", "Size of the host's swap.", |host| Some(Value::Gauge(host.swap))),
    ("ebb_host_swap_free_bytes", "Unused part of the host's swap.", |host| {
        Some(Value::Gauge(host.swap_free))
    }),
    ("ebb_host_guests", "Guests that the service knows of.", |host| {
        Some(Value::Gauge(host.policies.len() as u64))
    }),
    ("ebb_host_dry_run", "1 if the service only reports what it would do.", |host| {
        Some(Value::Gauge(host.is_dry_run.into()))
    }),
];

const GUEST: &[Family<PolicySample>] = &[
    ("ebb_guest_up", "1 if the guest's monitor answers.", |guest| {
        Some(Value::Gauge(guest.is_up.into()))
    }),
    ("ebb_workingset_refault_anon", "Pages that came back from the host's swap.", |guest| {
        Some(Value::Counter(guest.workingset?[0]))
    }),
    (
        "ebb_workingset_activate_anon",
        "Pages that came back soon enough to be activated.",
        |guest| Some(Value::Counter(guest.workingset?[1])),
    ),
    ("ebb_workingset_restore_anon", "Pages that came back and had been active before.", |guest| {
        Some(Value::Counter(guest.workingset?[2]))
    }),
    (
        "ebb_memory_stall_seconds",
        "Time that some of the guest's threads stalled on memory.",
        |guest| guest.stall.map(Value::Time),
    ),
    ("ebb_guest_major_faults", "Faults of the guest's monitor that waited for a read.", |guest| {
        Some(Value::Counter(guest.major_faults))
    }),
    ("ebb_guest_working_set_bytes", "Estimate of the memory that the guest uses.", |guest| {
        Some(Value::Gauge(guest.working_set))
    }),
    ("ebb_guest_ceiling_bytes", "The guest's share of a tight budget.", |guest| {
        guest.ceiling.map(Value::Gauge)
    }),
    ("ebb_guest_protected_bytes", "The lease on the guest's memory.low.", |guest| {
        Some(Value::Gauge(guest.protected))
    }),
    (
        "ebb_balloon_shortfall_bytes",
        "How far the balloon fell short of the policy's last target.",
        |guest| Some(Value::Gauge(guest.shortfall)),
    ),
];

impl Collector for HostSample {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, help, read) in HOST {
            family(
                &mut encoder,
                name,
                help,
                read(self).map(|value| (Vec::new(), value)).into_iter(),
            )?;
        }
        let guests = || self.policies.iter().map(|guest| (("vm", guest.name.as_str()), guest));
        for (name, help, read) in GUEST {
            let series = guests().filter_map(|(vm, guest)| Some((vec![vm], read(guest)?)));
            family(&mut encoder, name, help, series)?;
        }
        let actions = guests().flat_map(|(vm, guest)| {
            guest.actions.iter().map(move |&(action, reason, count)| {
                (vec![vm, ("action", action), ("reason", reason)], Value::Counter(count))
            })
        });
        family(&mut encoder, "ebb_reclaim_actions", "What the policy decided, and why.", actions)?;
        let reclaimed = guests().flat_map(|(vm, guest)| {
            let amounts = guest.reclaimed.iter();
            amounts
                .map(move |&(action, bytes)| (vec![vm, ("action", action)], Value::Counter(bytes)))
        });
        family(
            &mut encoder,
            "ebb_reclaim_bytes",
            "Host memory that the policy has freed.",
            reclaimed,
        )?;
        Guests::write(&self.guests, encoder)
    }
}
