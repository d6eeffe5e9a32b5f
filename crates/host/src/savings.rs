//! What a dry run could have saved.

use ebb_api::{GuestReport, HostReport};
use ebb_units::Size;

/// Returns the log lines of a dry run: one for each guest that could give up at least 1 MiB, and
/// then the total.
pub fn savings(host: &HostReport) -> Vec<String> {
    let amounts = |trim, park| {
        format!("{} by trimming and {} by moving sleeping memory to swap", Size(trim), Size(park))
    };
    let savers = host
        .guests
        .iter()
        .filter(|guest| guest.trimmable.unwrap_or(0) + guest.parkable >= Size::mib(1).0);
    let mut lines: Vec<_> = savers
        .map(|guest| {
            format!(
                "{}: could give up {}",
                guest.name,
                amounts(guest.trimmable.unwrap_or(0), guest.parkable)
            )
        })
        .collect();
    let sum = |read: fn(&GuestReport) -> u64| host.guests.iter().map(read).sum::<u64>();
    let trim = sum(|guest| guest.trimmable.unwrap_or(0));
    let park = sum(|guest| guest.parkable);
    let mut total = format!(
        "the guests cost {}, and could give up {}: {}",
        Size(host.charged),
        Size(trim + park),
        amounts(trim, park)
    );
    let unknown = sum(|guest| guest.trimmable.is_none().into());
    if unknown > 0 {
        total += &format!(
            "; {unknown} of {} give no current statistics or cannot be trimmed, so a trim of those is not counted",
            host.guests.len()
        );
    }
    lines.push(total);
    lines
}
