//! Where this process is running, and where the checkout is.

use std::path::Path;

/// A file that only a lab host has.
pub(crate) const LAB_MARKER: &str = "/in-the-lab-host";

/// Whether this process is in a lab host.
pub fn is_in_lab() -> bool {
    Path::new(LAB_MARKER).exists()
}

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in a workspace")
}
