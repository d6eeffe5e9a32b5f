//! Going through the images of a snapshot's disks and pmem devices.

use crate::format::{DeviceId, Image, Snapshot};

/// The ID of the disk with the kernel's modules, in a guest that runs ebb's init.
pub const MODULES_DISK: &str = "modules";
/// The file name of the root file system of such a guest, which is its first pmem image.
const ROOT_IMAGE: &str = "image";
/// The names that [`ImageRole::Cached`] can have.
pub(crate) const CACHED_IMAGES: [&str; 2] = [ROOT_IMAGE, MODULES_DISK];

/// What an image is to the guest, which decides whether a snapshot's folder holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImageRole {
    /// The writable disk with this index among all the disks. The folder holds a copy of it.
    WritableDisk(usize),
    /// An image from the image cache, which may be pruned, so the folder holds a hard link to it
    /// under this name. Through the link, clones still share its pages with the guests that boot
    /// from it.
    Cached(&'static str),
    /// Any other read-only image, which stays outside the folder.
    ReadOnly,
}

impl ImageRole {
    /// Whether the guest can write to the image.
    pub fn is_writable(self) -> bool {
        matches!(self, Self::WritableDisk(_))
    }
}

impl Snapshot {
    /// The images of the disks, and then those of the pmem devices.
    pub fn images(&self) -> impl Iterator<Item = (ImageRole, &Image)> {
        let images = self.machine.config.images().map(|(_, image)| image);
        self.image_roles().into_iter().zip(images)
    }

    /// The same images as [`Self::images`], in the same order.
    pub(crate) fn images_mut(&mut self) -> impl Iterator<Item = (ImageRole, &mut Image)> {
        let roles = self.image_roles();
        let config = &mut self.machine.config;
        let disks = config.disks.iter_mut().map(|disk| &mut disk.image);
        let pmem = config.pmem.iter_mut().map(|pmem| &mut pmem.image);
        roles.into_iter().zip(disks.chain(pmem))
    }

    fn image_roles(&self) -> Vec<ImageRole> {
        let config = &self.machine.config;
        let has_init = self.init_version.is_some();
        let disks = config.disks.iter().enumerate().map(|(index, disk)| match disk.is_read_only {
            true if has_init && disk.id == MODULES_DISK => ImageRole::Cached(MODULES_DISK),
            true => ImageRole::ReadOnly,
            false => ImageRole::WritableDisk(index),
        });
        let pmem = (0..config.pmem.len()).map(|index| match index {
            0 if has_init => ImageRole::Cached(ROOT_IMAGE),
            _ => ImageRole::ReadOnly,
        });
        disks.chain(pmem).collect()
    }
}

impl crate::format::Config {
    /// The images of the disks and then of the pmem devices, each with the ID of its device.
    pub fn images(&self) -> impl Iterator<Item = (DeviceId, &Image)> {
        let disks = self.disks.iter().map(|disk| (DeviceId::disk(&disk.id), &disk.image));
        let pmem = self.pmem.iter().map(|pmem| (DeviceId::pmem(&pmem.id), &pmem.image));
        disks.chain(pmem)
    }
}
