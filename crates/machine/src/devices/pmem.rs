//! virtio-pmem, read-only. The guest reads the image in place, so the queue only carries flushes.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{anyhow, ensure};
use ebb_memory::GuestRam;
use ebb_virtio::{Description, Device, Fault, Request, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

use super::{DeviceId, ImageFile, MachineDevice};
use crate::arch;
use crate::config::PmemImage;

const QUEUE_SIZE: u16 = 64;
const FLUSH: u32 = 0;
const SUCCESS: u32 = 0;
const FAILURE: u32 = u32::MAX;

/// A virtio-pmem device.
pub struct Pmem {
    ram: Arc<GuestRam>,
    image: MappedImage,
}

/// An image that has been mapped into the guest's physical address space.
pub struct MappedImage {
    /// The `id` in the API.
    name: String,
    file: Arc<ImageFile>,
    addresses: Range<u64>,
}

/// The largest image. RAM has the same limit, since KVM may allocate metadata for every page.
const MAX_BYTES: u64 = 1 << 40;

/// Opens an image, and maps it after everything else in `ram`.
pub fn map_pmem(image: &PmemImage, ram: &GuestRam) -> anyhow::Result<MappedImage> {
    let path = &image.path;
    ensure!(
        path.exists() || !path.as_os_str().as_encoded_bytes().ends_with(b",ro"),
        "there is no pmem image {path:?}; pmem is always read-only, so leave out ,ro"
    );
    let opened = ImageFile::open("pmem image", path, true)?;
    ensure!(opened.bytes <= MAX_BYTES, "the pmem image {path:?} is larger than 1 TiB; use --disk");
    ensure!(opened.bytes > 0, "the pmem image {path:?} is empty; give a raw file system image");
    let address = arch::pmem_address(ram.readable().last_addr().0);
    let addresses = ram.add_pmem(&opened.file, opened.bytes, address).map_err(|error| {
        let remedy = match error.kind() {
            std::io::ErrorKind::StorageFull => "free some room there",
            _ => "keep it on a file system that has mmap, or use --disk",
        };
        anyhow!("cannot map the pmem image {path:?}: {error}; {remedy}")
    })?;
    Ok(MappedImage { name: image.id.clone(), file: Arc::new(opened), addresses })
}

impl Pmem {
    /// Creates the device for an image that is mapped in `ram`.
    pub fn new(image: MappedImage, ram: Arc<GuestRam>) -> Self {
        Self { ram, image }
    }
}

impl MachineDevice for Pmem {
    fn id(&self) -> DeviceId {
        DeviceId::pmem(&self.image.name)
    }

    fn image(&self) -> Option<Arc<ImageFile>> {
        Some(Arc::clone(&self.image.file))
    }
}

impl Device for Pmem {
    fn describe(&self) -> Description {
        let Range { start, end } = self.image.addresses;
        Description {
            name: format!("pmem {}", self.image.name.escape_debug()),
            id: VIRTIO_ID_PMEM,
            features: 0,
            queue_sizes: vec![QUEUE_SIZE],
            config: Arc::new([start.to_le_bytes(), (end - start).to_le_bytes()].concat()),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        let [ring] = rings else { return Ok(None) };
        let memory = self.memory();
        let more = ring.drain(memory, QUEUE_SIZE.into(), |chain| {
            let Some(mut request) = Request::new(memory, chain) else { return 0 };
            // No write ever reaches the image, so a flush has nothing to wait for.
            let is_flush = request.readable.read().map(u32::from_le_bytes) == Some(FLUSH);
            let status = if is_flush { SUCCESS } else { FAILURE };
            super::used_length(request.writable.write(&status.to_le_bytes()))
        })?;
        Ok(more.then_some(now))
    }
}
