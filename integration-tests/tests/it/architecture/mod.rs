//! Holds the architecture page to the workspace.

mod imports;

use std::collections::{BTreeMap, BTreeSet};

use ebb_integration_tests::product::cargo_metadata;

#[test]
fn the_pages_import_graph_is_cargos() {
    let page = include_str!("../../../../docs/architecture.md");
    let section = page.split("\n## ").find(|section| section.starts_with("Crates")).unwrap();
    let names = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let rows = section.lines().filter(|line| line.starts_with("| `")).map(|row| {
        let cells: Vec<_> = row.split('|').collect();
        (names(cells[1]).next().unwrap(), names(cells[3]).collect::<BTreeSet<_>>())
    });

    let metadata = cargo_metadata();
    let ours = metadata["packages"].as_array().unwrap().iter().filter_map(|package| {
        let imports = package["dependencies"].as_array().unwrap().iter();
        let imports =
            imports.filter_map(|import| import["name"].as_str().unwrap().strip_prefix("ebb-"));
        Some((package["name"].as_str().unwrap().strip_prefix("ebb-")?, imports.collect()))
    });
    assert_eq!(rows.collect::<BTreeMap<_, _>>(), ours.collect());
}
