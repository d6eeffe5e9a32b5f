//! A build on a volume.

use ebb_integration_tests::report::Section;

use crate::Args;

pub fn beside_scratch(_: &Args) -> Section {
    Section::new("A build on a volume")
}
