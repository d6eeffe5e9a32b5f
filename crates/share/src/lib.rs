//! Sharing the host's folders with a guest over virtio-fs.
