//! What a guest needs to run a container image. `docs/images.md` is the user's view.
//!
//! A [`Source`] is converted once into an EROFS file in the [`Cache`]. A [`Kernel`] supplies the
//! initramfs, and [`Cache::scratch_disk`] the disk that the guest writes to.
//!
//! A conversion (`convert`) goes through these modules:
//!
//! - `index` and `manifest` find the layers of a container image.
//! - `layer` reads a tar stream, and `folder` a folder of the host.
//! - File data is appended to the `store` as it is read. Only the metadata is held in memory, in
//!   the `tree`, so no path from an archive is ever used on the host.
//! - `erofs` writes the tree after the data, which makes the store a file system.

mod accounts;
mod acl;
mod attributes;
mod blob;
mod bundle;
mod cache;
mod convert;
mod digest;
mod entries;
mod erofs;
mod errors;
mod folder;
mod header;
mod index;
mod initramfs;
mod kernel;
mod layer;
mod layered;
mod little_endian;
mod manifest;
mod pax;
mod platform;
mod progress;
mod registry;
mod scratch;
mod source;
mod sparse;
mod stall;
mod store;
mod text;
mod tree;
mod unpacked;

pub use cache::{Cache, Entry, Hash, Image, SHORT_ID, TEMPLATE_LIFETIME, TemplateKey};
pub use kernel::{Kernel, LoadedKernel, Needs, is_kernel_package};
pub use manifest::Settings;
pub use progress::{NoProgress, Progress};
pub use scratch::{MAX_SCRATCH, MIN_SCRATCH};
pub use source::{Pull, Source};
