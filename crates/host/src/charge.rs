//! All the RAM that guests cost their host, with what they share counted once.

use std::collections::BTreeMap;

use ebb_api::{CachedImage, Charge};

/// The kernel's figures for one guest, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// All that is charged to the guest's cgroup, plus its hugetlb pages. For a guest with no
    /// cgroup of its own, this is only the memory and the page tables of its process.
    pub total: u64,
    /// The part of `total` that is page cache.
    pub cache: u64,
    /// What the guest has in swap.
    pub swapped: u64,
}

/// The memory in which zram keeps compressed pages. zswap needs no such figure, because the kernel
/// charges its memory to each cgroup.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    /// The RAM that the host's zram swap devices take up.
    pub bytes: u64,
    /// All that the host has in swap.
    pub swapped: u64,
}

impl Pool {
    /// Returns the part of the pool that holds `swapped` bytes of swap. The kernel does not say
    /// whose pages take up the pool, so it is divided in proportion to what each process has in
    /// swap.
    pub(crate) fn share(self, swapped: u64) -> u64 {
        scaled(self.bytes, swapped.min(self.swapped), self.swapped)
    }
}

/// Returns `bytes * part / whole`, or 0 if `whole` is 0.
fn scaled(bytes: u64, part: u64, whole: u64) -> u64 {
    let scaled = (u128::from(bytes) * u128::from(part)).checked_div(whole.into());
    scaled.map_or(0, |scaled| scaled.try_into().unwrap_or(u64::MAX))
}

/// What some guests cost, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Charges {
    /// Each guest's charge, in the order in which the guests were given.
    pub guests: Vec<Charge>,
    /// What the guests cost together.
    pub total: u64,
    /// The part of `total` that is page cache.
    pub cache: u64,
    /// The part of `total` that is in zram.
    pub pool: u64,
}

/// The host's page cache of one image.
#[derive(Clone, Copy, Default)]
struct ImageCache {
    bytes: u64,
    /// The number of guests that have the image open.
    users: u64,
    /// Whether another guest has it open, or the next one will.
    is_shared: bool,
}

impl Charges {
    /// Works out the charges from each guest's usage and the images that it has open.
    ///
    /// The kernel charges a page of an image to the cgroup that read it first, which need not be a
    /// guest's. So each image's page cache is divided equally between the guests that have it open.
    pub fn new(guests: &[(Usage, &[CachedImage])], pool: Pool) -> Self {
        let mut images = BTreeMap::<_, ImageCache>::new();
        for image in guests.iter().flat_map(|(_, images)| *images) {
            let cache = images.entry((image.device, image.inode)).or_default();
            cache.bytes = cache.bytes.max(image.cached_bytes);
            cache.users += 1;
            cache.is_shared = cache.users > 1 || image.is_template;
        }
        let charge = |(usage, own): &(Usage, &[CachedImage])| {
            let cache_of = |image: &CachedImage| images[&(image.device, image.inode)];
            // A template's pages are charged to the process that has written it, not to its clones.
            let read_here = own.iter().filter(|image| !image.is_template).map(cache_of);
            let own = || own.iter().map(cache_of);
            let of_images = sum(own().map(|image| image.bytes / image.users));
            // The rest of the cgroup's page cache is of other files, such as the guest's kernel.
            let of_other_files =
                usage.cache.saturating_sub(sum(read_here.map(|image| image.bytes)));
            let host_cache_bytes = of_images.saturating_add(of_other_files);
            let private = usage.total.saturating_sub(usage.cache);
            Charge {
                charged_bytes: sum([private, pool.share(usage.swapped), host_cache_bytes]),
                host_cache_bytes,
                shared_bytes: sum(own().filter(|image| image.is_shared).map(|image| image.bytes)),
            }
        };
        let total_of = |read: fn(&Usage) -> u64| sum(guests.iter().map(|(usage, _)| read(usage)));
        let in_cgroups = total_of(|usage| usage.cache);
        let cache = sum(images.values().map(|image| image.bytes)).max(in_cgroups);
        let pool = pool.share(total_of(|usage| usage.swapped));
        Self {
            guests: guests.iter().map(charge).collect(),
            total: sum([total_of(|usage| usage.total).saturating_sub(in_cgroups), cache, pool]),
            cache,
            pool,
        }
    }
}

/// Adds amounts up. The sum saturates, because a VMM can claim any figure.
fn sum(amounts: impl IntoIterator<Item = u64>) -> u64 {
    amounts.into_iter().fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(inode: u64, cached_bytes: u64) -> CachedImage {
        CachedImage { device: 1, inode, cached_bytes, is_template: false }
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
    fn a_template_is_shared_even_if_it_has_one_clone() {
        let images = [CachedImage { is_template: true, ..image(1, 60) }, image(2, 10)];
        let charges = Charges::new(&[(Usage::default(), &images[..])], Pool::default());
        assert_eq!(figures(&charges), [[70, 70, 60]]);
    }

    #[test]
    fn zram_is_divided_by_swap_and_other_programs_keep_their_part() {
        let guests = [100, 300].map(|swapped| (Usage { total: 10, cache: 0, swapped }, &[][..]));
        let charges = Charges::new(&guests, Pool { bytes: 200, swapped: 800 });
        assert_eq!((figures(&charges), charges.total), (vec![[35, 0, 0], [85, 0, 0]], 120));
    }
}
