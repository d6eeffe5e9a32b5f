//! Drivers that break the rules.

use ebb_integration_tests::eventually;
use virtio_drivers::transport::{DeviceStatus, Transport};

use super::raw::*;

#[track_caller]
fn needs_reset_and_recovers(raw: &mut RawDriver) {
    let status = || raw.transport.get_status();
    eventually("the device to give up", status, |status| {
        status.contains(DeviceStatus::DEVICE_NEEDS_RESET)
    });
    raw.start(LINUX, &[0, 1, 2, 3]);
    raw.write(blocks(1..2), 1);
    raw.report(blocks(1..2));
    assert_eq!(raw.present(blocks(1..2)), 0);
}

#[test]
fn a_broken_ring_stops_the_device_until_it_is_reset() {
    let mut raw = RawDriver::filled();
    for (size, table) in [(128, 1 << 40), (128, 0x1001), (100, 0x1000), (256, 0x1000), (0, 0x1000)]
    {
        raw.prepare(LINUX, &[0, 1, 2, 3]);
        raw.transport.queue_set(0, size, table, 0x2000, 0x3000);
        raw.transport.finish_init();
        needs_reset_and_recovers(&mut raw);
    }

    // An index far ahead of the ring, and then a head that is not in the table.
    for ring in [[0, 0, 0, 9, 0, 0], [0, 0, 1, 0, 0, 9]] {
        raw.put(RawDriver::table(INFLATE) + 0x1000, &ring);
        raw.transport.notify(INFLATE);
        needs_reset_and_recovers(&mut raw);
    }

    raw.prepare(LINUX | 1 << 3, &[0, 1, 2, 3]);
    assert!(
        !raw.transport.get_status().contains(DeviceStatus::FEATURES_OK),
        "free page hinting was not offered"
    );
    raw.transport.finish_init();
    needs_reset_and_recovers(&mut raw);
}

#[test]
fn looping_and_out_of_range_descriptor_chains_are_completed() {
    let mut raw = RawDriver::filled();
    for queue in [INFLATE, DEFLATE, 3] {
        raw.request(queue, &[descriptor(0x9000, 4, NEXT, 0)]);
        raw.request(queue, &[descriptor(0x9000, 0, NEXT, 1), descriptor(0x9000, 0, NEXT, 0)]);
        raw.request(queue, &[descriptor(0x9000, 4, NEXT, 999)]);
        raw.request(queue, &[descriptor(u64::MAX, u32::MAX, 0, 0)]);
        raw.request(queue, &[descriptor(1 << 40, 16, 4, 0)]);
    }
    raw.wait_for_deferred_discards();
    assert!(raw.holds(blocks(1..31), 1));
}

#[test]
fn random_register_accesses_leave_a_device_that_works() {
    let mut raw = RawDriver::filled();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200_000 {
        let offset = if random.u8(..10) == 0 {
            random.u64(..) >> random.u32(..64)
        } else {
            random.u64(..0x48) * 4
        };
        let mut bytes = (random.u64(..) >> random.u32(32..64)).to_le_bytes();
        let bytes = &mut bytes[..if random.bool() { 4 } else { random.usize(..=8) }];
        if random.bool() {
            raw.machine.mmio.read(offset, bytes)
        } else {
            raw.machine.mmio.write(offset, bytes)
        }
    }
    raw.start(LINUX, &[0, 1, 2, 3]);
    raw.report(blocks(1..2));
    assert_eq!(raw.present(blocks(1..2)), 0);
}
