//! Going through the images of a snapshot's disks and pmem devices.

use crate::format::{DeviceId, Image, Snapshot};

/// What an image is to the guest, which decides whether a snapshot's folder holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImageRole {
    /// The writable disk with this index among all the disks. The folder holds a copy of it.
    WritableDisk(usize),
    /// The root file system of a guest that runs ebb's init, which is its first pmem image. The
    /// folder holds a hard link to it, since the image cache may be pruned. Through the link, clones
    /// still share its pages with the guests that boot from it.
    Root,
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
        let disks = config.disks.iter().enumerate().map(|(index, disk)| {
            if disk.is_read_only { ImageRole::ReadOnly } else { ImageRole::WritableDisk(index) }
        });
        let pmem = (0..config.pmem.len()).map(|index| {
            let is_root = index == 0 && self.init_version.is_some();
            if is_root { ImageRole::Root } else { ImageRole::ReadOnly }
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
