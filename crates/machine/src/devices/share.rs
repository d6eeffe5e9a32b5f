//! The virtio-fs device, as a part of the machine.
