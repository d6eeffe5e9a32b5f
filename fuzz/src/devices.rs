//! Fuzzes the balloon, disk, network and entropy devices with arbitrary register accesses and ring
//! contents.

use std::net::SocketAddrV4;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use arbitrary::Arbitrary;
use ebb_balloon::{Balloon, OfferedFeatures};
use ebb_machine::devices::{Block, Entropy, IoStatus, Net};
use ebb_machine::{Disk, Interface};
use ebb_memory::{Backing, Discarder, GuestRam, Options};
use ebb_network::{Flow, GATEWAY, Network, Settings};
use ebb_virtio::Notifiers;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;

use crate::driver::{Driver, Number, QUEUES, RAM_BYTES};

static IMAGE: [u8; 64 << 10] = [7; _];

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Kind {
    Balloon,
    Disk,
    ReadOnlyDisk,
    Net,
    /// The network device on a user-mode network that allows nothing.
    UserNet,
    Entropy,
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// Resets the device, and starts it with these features.
    Start(u32),
    WriteRegister(u8, Number),
    /// An MMIO access of any offset and length, which is a write if it has a value.
    Access {
        offset: Number,
        length: u8,
        value: Option<[u8; 8]>,
    },
    /// Writes four words at an address in guest RAM.
    Put(Number, [Number; 4]),
    Offer {
        queue: u8,
        chain: Vec<(Number, Number, u8)>,
        last_next: Option<u8>,
    },
    /// A descriptor chain shaped like a virtio-blk request, which random input seldom produces.
    Request {
        kind: u8,
        sector: Number,
        data: (Number, Number),
        is_writable: bool,
    },
    /// A chain shaped like a discard or write-zeroes request, whose data is a range of the disk.
    Clear {
        is_discard: bool,
        sector: Number,
        sectors: Number,
        flags: u8,
    },
    /// Sends the network device a packet of this length from the host.
    Packet(u16),
    /// Advances the clock by this many milliseconds, and lets the device run.
    Serve(u16),
}

/// Runs a script of [`Step`]s against one device. Nothing may panic or hang, a reset must bring the
/// device back, and a disk image may neither grow nor, if it is read-only, change.
pub fn devices(input: &[u8]) {
    let Some((kind, steps)) = crate::script::<Kind, Step>(input) else { return };
    let options = Options { size: RAM_BYTES.into(), backing: Backing::Small, ..Options::default() };
    let ram = Arc::new(GuestRam::new(options).unwrap());
    let notifiers = Notifiers::new().unwrap();
    let (image, path) = crate::file_of(&IMAGE);
    let (tap, network) = UnixDatagram::pair().unwrap();
    [&tap, &network].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let shared = Arc::clone(&ram);
    let mut driver = match kind {
        Kind::Balloon => Driver::new(
            ram,
            Balloon::new(
                Discarder::new(shared).unwrap(),
                OfferedFeatures::default(),
                Arc::clone(&notifiers),
            ),
            notifiers,
        ),
        Kind::Disk | Kind::ReadOnlyDisk => {
            let disk = Disk { is_read_only: kind == Kind::ReadOnlyDisk, ..Disk::new(path) };
            Driver::new(ram, Block::open(&disk, shared, &IoStatus::default()).unwrap(), notifiers)
        }
        Kind::Net => Driver::new(
            ram,
            Net::new(&"tap0".parse().unwrap(), tap.into(), shared, &IoStatus::default()),
            notifiers,
        ),
        Kind::UserNet => {
            let mut network = Network::open(&Settings::default()).unwrap();
            // This queues frames for the guest.
            let peer = SocketAddrV4::new(GATEWAY, 80);
            network.reset_lost_connections((1..200).map(|guest_port| Flow { guest_port, peer }));
            let io = IoStatus::default();
            Driver::new(
                ram,
                Net::with_user_network(&Interface::user(), network, shared, &io),
                notifiers,
            )
        }
        Kind::Entropy => Driver::new(ram, Entropy::new(Default::default(), shared), notifiers),
    };

    driver.start(u32::MAX);
    for step in steps {
        match step {
            Step::Start(features) => drop(driver.start(features)),
            Step::WriteRegister(register, value) => {
                driver.mmio.write(u64::from(register % 0x48) * 4, &value.narrow().to_le_bytes())
            }
            Step::Access { offset, length, value: None } => {
                driver.mmio.read(offset.wide(), &mut [0; 8][..usize::from(length % 9)])
            }
            Step::Access { offset, length, value: Some(value) } => {
                driver.mmio.write(offset.wide(), &value[..usize::from(length % 9)])
            }
            Step::Put(address, words) => driver
                .put(address.wide(), words.map(|word| word.narrow().to_le_bytes()).as_flattened()),
            Step::Offer { queue, chain, last_next } => {
                let chain: Vec<_> = chain
                    .iter()
                    .map(|(address, length, flags)| {
                        (address.wide(), length.narrow(), u16::from(*flags))
                    })
                    .collect();
                driver.offer(queue % QUEUES, &chain, last_next.map(u16::from));
                driver.serve(0);
            }
            Step::Request { kind, sector, data: (address, length), is_writable } => {
                const HEADER: u64 = 0x8000;
                driver.put(
                    HEADER,
                    [u64::from(kind % 14), sector.wide()].map(u64::to_le_bytes).as_flattened(),
                );
                let data = (address.wide(), length.narrow(), u16::from(is_writable) * 2);
                driver.offer(0, &[(HEADER, 16, 0), data, (HEADER + 16, 1, 2)], None);
                driver.serve(0);
            }
            Step::Clear { is_discard, sector, sectors, flags } => {
                const HEADER: u64 = 0x8000;
                let range = u64::from(sectors.narrow()) | u64::from(flags % 4) << 32;
                let words = [if is_discard { 11 } else { 13 }, 0, sector.wide(), range];
                driver.put(HEADER, words.map(u64::to_le_bytes).as_flattened());
                driver.offer(0, &[(HEADER, 32, 0), (HEADER + 32, 1, 2)], None);
                driver.serve(0);
            }
            // An error is ignored, since the socket's queue may be full.
            Step::Packet(length) => drop(network.send(&IMAGE[..length.into()])),
            Step::Serve(millis) => driver.serve(millis),
        }
    }

    driver.start(0);
    driver.serve(0);
    assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 0xf, "a reset has not brought it back");
    let mut contents = vec![0; IMAGE.len() + 1];
    assert_eq!(image.read_at(&mut contents, 0).unwrap(), IMAGE.len());
    assert!(kind == Kind::Disk || contents[..IMAGE.len()] == IMAGE);
}
