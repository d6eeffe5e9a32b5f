//! Tests of requests whose result the virtio specification defines, but which Linux cannot be made
//! to send.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use ebb_machine::devices::{Block, Net};
use ebb_machine::{Disk, Interface};
use ebb_memory::{Backing, GuestRam, Options};
use ebb_virtio::Notifiers;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_net::*;
use vm_memory::{Bytes, GuestAddress};

use crate::driver::{Driver, RAM_BYTES};

const BUFFER: u64 = 0x8000;
const WRITABLE: u16 = 2;

fn ram() -> Arc<GuestRam> {
    let options = Options { size: RAM_BYTES.into(), backing: Backing::Small, ..Options::default() };
    Arc::new(GuestRam::new(options).unwrap())
}

/// What a discard or write-zeroes request has done.
#[derive(Debug, PartialEq)]
struct Outcome {
    status: u32,
    /// The sectors that read as zeros afterwards.
    zero_sectors: Vec<usize>,
    /// How many sectors the disk image takes up on the host.
    allocated_sectors: u64,
}

/// Sends a discard or write-zeroes request to a disk of 32 sectors that are filled with sevens.
/// Each range is (first sector, sector count, flags).
fn clear(set_up: fn(&mut Disk), kind: u32, ranges: &[(u64, u32, u32)]) -> Outcome {
    let (image, path) = crate::file_of(&[7; 32 * 512]);
    let ram = ram();
    let mut disk = Disk::new(path);
    set_up(&mut disk);
    let device = Block::open(&disk, Arc::clone(&ram), &Default::default()).unwrap();
    let mut driver = Driver::new(ram, device, Notifiers::new().unwrap());
    driver.start(u32::MAX);
    let ranges = ranges.iter().flat_map(|&(sector, sectors, flags)| {
        [sector, u64::from(sectors) | u64::from(flags) << 32]
    });
    let request: Vec<_> =
        [kind.into(), 0].into_iter().chain(ranges).flat_map(u64::to_le_bytes).collect();
    driver.put(BUFFER + 1, &request);
    driver.offer(
        0,
        &[(BUFFER + 1, request.len().try_into().unwrap(), 0), (BUFFER, 1, WRITABLE)],
        None,
    );
    driver.serve(0);
    assert!(driver.is_completed(0));

    let mut contents = [0; 32 * 512];
    image.read_exact_at(&mut contents, 0).unwrap();
    let zeros = contents.chunks(512).enumerate().filter(|(_, sector)| *sector == [0; 512]);
    let status: u8 = driver.ram.memory().read_obj(GuestAddress(BUFFER)).unwrap();
    Outcome {
        status: status.into(),
        zero_sectors: zeros.map(|(number, _)| number).collect(),
        allocated_sectors: image.metadata().unwrap().blocks(),
    }
}

#[test]
fn discard_and_write_zeroes_clear_just_their_sectors_and_leave_a_hole_only_where_allowed() {
    let discard = VIRTIO_BLK_T_DISCARD;
    let zeroes = VIRTIO_BLK_T_WRITE_ZEROES;
    let cleared = |allocated_sectors| Outcome {
        status: VIRTIO_BLK_S_OK,
        zero_sectors: (7..17).collect(),
        allocated_sectors,
    };
    assert_eq!(clear(|_| {}, discard, &[(8, 9, 0), (7, 1, 0)]), cleared(24));
    assert_eq!(clear(|_| {}, zeroes, &[(7, 10, 1)]), cleared(24));
    assert_eq!(clear(|_| {}, zeroes, &[(7, 10, 0)]), cleared(32));
    assert_eq!(clear(|disk| disk.offers_discard = false, zeroes, &[(7, 10, 1)]), cleared(32));
}

#[test]
fn a_bad_discard_or_write_zeroes_changes_nothing() {
    let discard = VIRTIO_BLK_T_DISCARD;
    let zeroes = VIRTIO_BLK_T_WRITE_ZEROES;
    let [failed, unsupported] = [VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_UNSUPP].map(|status| Outcome {
        status,
        zero_sectors: Vec::new(),
        allocated_sectors: 32,
    });
    assert_eq!(clear(|_| {}, discard, &[(0, 8, 0), (30, 3, 0)]), failed);
    assert_eq!(clear(|_| {}, discard, &[(u64::MAX, 8, 0)]), failed);
    assert_eq!(clear(|_| {}, discard, &[(0, 8, 0); 33]), failed);
    assert_eq!(clear(|disk| disk.is_read_only = true, zeroes, &[(0, 8, 0)]), failed);
    assert_eq!(clear(|_| {}, discard, &[(0, 8, 1)]), unsupported);
    assert_eq!(clear(|_| {}, zeroes, &[(0, 8, 2)]), unsupported);
    assert_eq!(clear(|disk| disk.offers_discard = false, discard, &[(0, 8, 0)]), unsupported);
}

/// Queues a packet with the given flags, GSO type and frame length on the tap, followed by a packet
/// of 60 bytes. Returns the flags and the frame length of the first packet that reaches the driver,
/// which has a buffer of 2,000 bytes and an MTU of 1,000.
fn receive(features: &[u32], (flags, gso_type, frame_bytes): (u32, u32, usize)) -> (u32, usize) {
    let (tap, network) = UnixDatagram::pair().unwrap();
    let ram = ram();
    tap.set_nonblocking(true).unwrap();
    let interface = Interface { mtu: Some(1000), .."tap0".parse().unwrap() };
    let mut driver = Driver::new(
        Arc::clone(&ram),
        Net::new(&interface, tap.into(), ram, &Default::default()),
        Notifiers::new().unwrap(),
    );
    driver.start(features.iter().map(|bit| 1 << bit).sum());
    let mut packet = vec![0; 12 + frame_bytes];
    packet[0] = flags.try_into().unwrap();
    packet[1] = gso_type.try_into().unwrap();
    network.send(&packet).and(network.send(&[0; 12 + 60])).unwrap();
    driver.offer(0, &[(BUFFER, 12 + 2000, WRITABLE)], None);
    driver.serve(0);
    assert!(driver.is_completed(0));

    let memory = driver.ram.memory();
    let header: [u8; 12] = memory.read_obj(GuestAddress(BUFFER)).unwrap();
    assert_eq!(header[10..], [1, 0]);
    (header[0].into(), memory.read_obj::<u32>(GuestAddress(2048 + 8)).unwrap() as usize - 12)
}

#[test]
fn a_driver_gets_only_the_flags_and_the_packets_that_it_negotiated() {
    let csum = VIRTIO_NET_F_GUEST_CSUM;
    let tso = VIRTIO_NET_F_GUEST_TSO4;
    let mtu = VIRTIO_NET_F_MTU;
    let valid = VIRTIO_NET_HDR_F_DATA_VALID;
    let partial = VIRTIO_NET_HDR_F_NEEDS_CSUM;
    let gso = VIRTIO_NET_HDR_GSO_TCPV4;
    let dropped = (0, 60);
    assert_eq!(receive(&[csum], (valid, 0, 100)), (valid, 100));
    assert_eq!(receive(&[], (valid, 0, 100)), (0, 100));
    assert_eq!(receive(&[], (partial, 0, 100)), dropped);
    assert_eq!(receive(&[csum], (partial, gso, 1500)), dropped);
    assert_eq!(receive(&[csum, tso, mtu], (partial, gso, 1500)), (partial, 1500));
    assert_eq!([1014, 1015].map(|bytes| receive(&[mtu], (0, 0, bytes))), [(0, 1014), dropped]);
    assert_eq!([2000, 2001].map(|bytes| receive(&[], (0, 0, bytes))), [(0, 2000), dropped]);
}
