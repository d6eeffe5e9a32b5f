//! The metrics that only the host service has.

use std::fmt;

use ebb_api::{GuestReport, HostReport};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;

use crate::encoder::{Family, Value, family, per_guest};

const HOST: &[Family<HostReport>] = &[
    ("ebb_host_budget_bytes", "RAM that the guests may cost together.", |host| {
        Some(Value::Gauge(host.budget))
    }),
    ("ebb_host_resident_bytes", "Memory that the guests and their VMMs hold.", |host| {
        Some(Value::Gauge(host.resident))
    }),
    (
        "ebb_host_charged_bytes",
        "All the RAM that the guests cost, with shared memory counted once.",
        |host| Some(Value::Gauge(host.charged)),
    ),
    ("ebb_host_headroom_bytes", "What is left of the budget for more guests.", |host| {
        Some(Value::Gauge(host.budget.saturating_sub(host.charged)))
    }),
    ("ebb_host_headroom_target_bytes", "What the host wants free for the next jobs.", |host| {
        Some(Value::Gauge(host.need.headroom_bytes))
    }),
    ("ebb_host_need_bytes", "What has to be reclaimed for the host to have that.", |host| {
        Some(Value::Gauge(host.need.need_bytes))
    }),
    ("ebb_guest_oom_killed", "Guests that the host's OOM killer has ended.", |host| {
        Some(Value::Counter(host.oom_killed))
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
        Some(Value::Gauge(host.guests.len() as u64))
    }),
    ("ebb_host_dry_run", "1 if the service only reports what it would do.", |host| {
        Some(Value::Gauge(host.is_dry_run.into()))
    }),
];

const GUEST: &[Family<GuestReport>] = &[
    ("ebb_guest_up", "1 if the guest's VMM answers.", |guest| {
        Some(Value::Gauge(guest.status.is_some().into()))
    }),
    (
        "ebb_guest_charged_bytes",
        "All the RAM that the guest costs, with its part of what is shared.",
        |guest| Some(Value::Gauge(guest.charge.charged_bytes)),
    ),
    ("ebb_guest_host_cache_bytes", "The guest's part of the host's page cache.", |guest| {
        Some(Value::Gauge(guest.charge.host_cache_bytes))
    }),
    ("ebb_guest_shared_bytes", "Host page cache of images that other guests use too.", |guest| {
        guest.vmm.is_none().then_some(Value::Gauge(guest.charge.shared_bytes))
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
    (
        "ebb_guest_stall_seconds",
        "Time that the guest has waited for memory to come back.",
        |guest| Some(Value::Time(guest.estimated_stall)),
    ),
    ("ebb_guest_major_faults", "Faults of the guest's VMM that waited for a read.", |guest| {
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

#[derive(Debug)]
pub(crate) struct Host(pub HostReport);

impl Collector for Host {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, help, read) in HOST {
            let series = read(&self.0).map(|value| (Vec::new(), value));
            family(&mut encoder, name, help, series.into_iter())?;
        }
        per_guest(&mut encoder, GUEST, self.0.guests.iter().map(|guest| (&*guest.name, guest)))?;

        let guests = || self.0.guests.iter().map(|guest| (("vm", guest.name.as_str()), guest));
        let actions = guests().flat_map(|(vm, guest)| {
            guest.decisions.iter().map(move |&(action, reason, count)| {
                (vec![vm, ("action", action), ("reason", reason)], Value::Counter(count))
            })
        });
        family(&mut encoder, "ebb_reclaim_actions", "What the policy decided, and why.", actions)?;

        let reclaimed = || {
            guests().flat_map(|(vm, guest)| {
                let amounts = guest.reclaimed.iter();
                amounts.map(move |&(action, bytes, cpu)| (vec![vm, ("action", action)], bytes, cpu))
            })
        };
        let bytes = reclaimed().map(|(labels, bytes, _)| (labels, Value::Counter(bytes)));
        family(&mut encoder, "ebb_reclaim_bytes", "Host memory that the policy has freed.", bytes)?;
        let cpu = reclaimed().map(|(labels, _, cpu)| (labels, Value::Time(cpu)));
        family(&mut encoder, "ebb_reclaim_cpu_seconds", "CPU time that this has taken.", cpu)?;

        let costs = self.0.costs.iter();
        let costs = costs.map(|&(action, cost)| (vec![("action", action)], Value::Real(cost)));
        let help = "CPU time that an action has been measured to take for each byte.";
        family(&mut encoder, "ebb_reclaim_byte_cost_seconds", help, costs)?;

        // The `vm` label is the socket's name, and not the name in the status. A socket may be a
        // link to another guest's, and the two would then have the same labels.
        let statuses =
            self.0.guests.iter().filter_map(|guest| Some((&*guest.name, guest.status.as_ref()?)));
        crate::guest::write(&statuses.collect::<Vec<_>>(), encoder)
    }
}
