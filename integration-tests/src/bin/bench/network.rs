//! TCP through the user-mode network.

use ebb_integration_tests::report::Section;

use crate::Args;

pub fn beside_tap(_: &Args) -> Section {
    Section::new("TCP through the user-mode network")
}
