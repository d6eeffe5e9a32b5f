//! The chance that a guest soon needs memory again after the host has taken it.

use super::account::Account;
use crate::tuning::*;

/// The chance for memory that is free in the guest, which is also the least chance for its other
/// memory. A job that has recently started is assumed to need all that its guest has.
pub(super) fn of_free_memory(account: &Account) -> f64 {
    let now = account.observed_at.unwrap_or_default();
    let has_new_job = now < account.active_since + HALF_LIFE || account.is_woken();
    if account.is_active() && has_new_job { 1.0 } else { LEAST_CHANCE }
}

/// The chance for the guest's page cache: the fraction that it has read again after a trim.
pub(super) fn of_page_cache(account: &Account) -> f64 {
    account.trimmed_cache.reread_fraction().clamp(of_free_memory(account), 1.0)
}

/// The chance for memory that goes to swap.
///
/// From an active guest the kernel takes the coldest pages first, so any stall shows that the
/// remaining pages are in use. A park of an idle guest takes pages however hot they are, so there
/// the chance is the fraction of the guest's memory that has recently refaulted.
pub(super) fn of_swapped_memory(account: &Account) -> f64 {
    let chance = if account.is_active() {
        account.refaults.stall_fraction()
    } else {
        account.refaults.bytes / account.observed.held.max(1) as f64
    };
    chance.clamp(of_free_memory(account), 1.0)
}
