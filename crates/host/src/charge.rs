//! All the RAM that guests cost their host, with what they share counted once.

use std::collections::BTreeMap;

use ebb_api::{CachedImage, Charge};

/// The kernel's figures for one guest, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// All that is charged to its cgroup, and its hugetlb pages. A guest with no cgroup of its own has only the
    /// memory and the page tables of its process here.
    pub total: u64,
    /// The part of that which is page cache.
    pub cache: u64,
    /// What it has in swap.
    pub swapped: u64,
}

/// zram's own memory. zswap needs no such figure, since the kernel charges that to each cgroup.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    /// The RAM that the host's zram swap devices take up.
    pub bytes: u64,
    /// All that the host has in swap.
    pub swapped: u64,
}

impl Pool {
    /// The kernel does not say whose pages take up the pool, so it is divided by what each has in swap.
    pub(crate) fn share(self, swapped: u64) -> u64 {
        scaled(self.bytes, swapped.min(self.swapped), self.swapped)
    }
}

/// `bytes` times `part` over `whole`, or 0 if that is 0.
fn scaled(bytes: u64, part: u64, whole: u64) -> u64 {
    let scaled = (u128::from(bytes) * u128::from(part)).checked_div(whole.into());
    scaled.map_or(0, |scaled| scaled.try_into().unwrap_or(u64::MAX))
}

/// What some guests cost, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Charges {
    /// Each guest's, in the order that they were given.
    pub guests: Vec<Charge>,
    /// All of it.
    pub total: u64,
    /// The part of that which is page cache.
    pub cache: u64,
    /// The part which is in zram.
    pub pool: u64,
}

impl Charges {
    /// The kernel charges a page of an image to whoever read it first, who need not be a guest. So an image is
    /// divided equally between the guests that have it open.
    pub fn new(guests: &[(Usage, &[CachedImage])], pool: Pool) -> Self {
        let mut images = BTreeMap::<_, (u64, u64)>::new();
        for image in guests.iter().flat_map(|(_, images)| *images) {
            let (cached, users) = images.entry((image.device, image.inode)).or_default();
            *cached = image.cached_bytes.max(*cached);
            *users += 1;
        }
        let charge = |(usage, own): &(Usage, &[CachedImage])| {
            let own = || own.iter().map(|image| images[&(image.device, image.inode)]);
            // This is the cache of other files, such as its kernel.
            let other = usage.cache.saturating_sub(sum(own().map(|(cached, _)| cached)));
            let host_cache_bytes = sum(own().map(|(cached, users)| cached / users).chain([other]));
            let private = usage.total.saturating_sub(usage.cache);
            Charge {
                charged_bytes: sum([private, pool.share(usage.swapped), host_cache_bytes]),
                host_cache_bytes,
                shared_bytes: sum(own().filter(|&(_, users)| users > 1).map(|(cached, _)| cached)),
            }
        };
        let total_of = |read: fn(&Usage) -> u64| sum(guests.iter().map(|(usage, _)| read(usage)));
        let in_cgroups = total_of(|usage| usage.cache);
        let cache = sum(images.values().map(|&(cached, _)| cached)).max(in_cgroups);
        let pool = pool.share(total_of(|usage| usage.swapped));
        Self {
            guests: guests.iter().map(charge).collect(),
            total: sum([total_of(|usage| usage.total).saturating_sub(in_cgroups), cache, pool]),
            cache,
            pool,
        }
    }
}

/// A VMM can claim any figure, so this saturates.
fn sum(amounts: impl IntoIterator<Item = u64>) -> u64 {
    amounts.into_iter().fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(inode: u64, cached_bytes: u64) -> CachedImage {
        CachedImage { device: 1, inode, cached_bytes }
    }

    fn figures(charges: &Charges) -> Vec<[u64; 3]> {
        let figures =
            |guest: &Charge| [guest.charged_bytes, guest.host_cache_bytes, guest.shared_bytes];
        charges.guests.iter().map(figures).collect()
    }

    #[test]
    fn a_shared_image_counts_once_whoever_the_kernel_charges() {
        let usage = |cache| Usage { total: 100 + cache, cache, swapped: 0 };
        let first = [image(1, 60), image(2, 10)];
        let second = [image(1, 60)];
        for caches in [[70, 0], [10, 60], [10, 0]] {
            let guests = [(usage(caches[0]), &first[..]), (usage(caches[1]), &second[..])];
            let charges = Charges::new(&guests, Pool::default());
            assert_eq!(
                (figures(&charges), charges.total),
                (vec![[140, 40, 60], [130, 30, 60]], 270)
            );
        }
    }

    #[test]
    fn zram_is_divided_by_swap_and_other_programs_keep_their_part() {
        let guests = [100, 300].map(|swapped| (Usage { total: 10, cache: 0, swapped }, &[][..]));
        let charges = Charges::new(&guests, Pool { bytes: 200, swapped: 800 });
        assert_eq!((figures(&charges), charges.total), (vec![[35, 0, 0], [85, 0, 0]], 120));
    }
}
