//! The server on real folders, driven by FUSE requests that no guest kernel has checked.

mod bounds;
mod files;
mod guest;
mod limits;
mod locks;
