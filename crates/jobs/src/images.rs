//! The entries of the cache that a job's guest is made from.

use ebb_image::{Image, Kernel};

/// The files that a guest runs from. Keep this while it runs, so that they stay in the cache.
pub struct Images {
    /// The container image.
    pub root: Image,
    pub(crate) modules: Option<Image>,
    pub(crate) kernel: Kernel,
}
