//! How large the guest of a pod is, and what the host must allow it.

const MIB: u64 = 1 << 20;
/// What the guest's kernel and the init take, whatever the guest's size.
const KERNEL_BYTES: u64 = 96 * MIB;
/// The kernel's records of the RAM and of the images, and its watermarks, grow with the guest.
const KERNEL_DIVISOR: u64 = 16;
/// Sizes are rounded up to an eighth of a power of two, or at least to this, since each size needs
/// a template.
const MIN_STEP: u64 = 64 * MIB;
/// What the VMM and the host's kernel take beside the guest's RAM, with page tables in proportion.
const VMM_BYTES: u64 = 32 * MIB;
const VMM_DIVISOR: u64 = 128;
/// A guest's images may add up to this much more than its RAM. Each takes a 64th of its size there.
const IMAGE_ALLOWANCE: u64 = 1024 * MIB;

/// The size of a guest whose containers can use a given amount of memory together.
#[derive(Clone, Copy)]
pub struct GuestSize {
    /// What the containers can use, in bytes.
    pub usable: u64,
}

impl GuestSize {
    /// The guest's RAM.
    pub fn memory(self) -> u64 {
        let needed = self.usable + KERNEL_BYTES + self.usable / KERNEL_DIVISOR;
        needed.next_multiple_of(MIN_STEP.max(1 << (needed.ilog2() - 3)))
    }

    /// The most that the guest can cost the host, apart from page cache. Under a lower limit the
    /// host could kill the whole pod, before any container has reached a limit of its own.
    pub fn most_on_host(self) -> u64 {
        self.memory() + VMM_BYTES + self.memory() / VMM_DIVISOR
    }

    pub(super) fn room_for_images(self) -> u64 {
        self.memory() + IMAGE_ALLOWANCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_has_room_for_its_kernel_and_one_of_few_sizes() {
        let mib = |limit| GuestSize { usable: limit * MIB }.memory() / MIB;
        assert_eq!([16, 64, 128, 1000, 1024, 8192].map(mib), [128, 192, 256, 1280, 1280, 9216]);
    }
}
