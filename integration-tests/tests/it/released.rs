//! Checks that ebb still offers every flag, route, field and metric name in `released.txt`.

use std::time::Duration;

use ebb_api::{GuestReport, HostReport, LastDecision, Overview};
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_metrics::Format;
use ebb_reclaim::{Action, Reason};
use serde_json::Value;
use strum::VariantArray;

/// Returns the lines of `released.txt` that start with `kind`, each split into its other words.
fn released(kind: &str) -> Vec<Vec<&'static str>> {
    let lines = include_str!("released.txt")
        .lines()
        .filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' '));
    let lines: Vec<_> = lines.map(|line| line.split(' ').collect()).collect();
    assert!(!lines.is_empty());
    lines
}

#[test]
fn released_commands_have_their_flags() {
    let is_short_flag = |word: &str| matches!(word.as_bytes(), [b'-', _, b',']);
    for line in released("command") {
        let help = output_of(&mut ebb(&format!("{} --help", line[0])));
        let offered: Vec<_> = help
            .lines()
            .filter_map(|line| line.split_whitespace().find(|word| !is_short_flag(word)))
            .collect();
        assert!(line[1..].iter().all(|flag| offered.contains(flag)), "{line:?}:\n{help}");
    }
}

/// This checks only `openapi.json`. Other tests check that the server and that file agree.
#[test]
fn released_routes_have_their_fields() {
    let description: Value =
        serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap();
    fn resolve<'a>(description: &'a Value, schema: &'a Value) -> &'a Value {
        match (schema["$ref"].as_str(), schema.get("items")) {
            (Some(reference), _) => {
                resolve(description, description.pointer(&reference[1..]).unwrap())
            }
            (None, Some(items)) => resolve(description, items),
            (None, None) => schema,
        }
    }
    for line in released("route") {
        let operation =
            description["paths"][line[1]].get(line[0]).unwrap_or_else(|| panic!("{line:?}"));
        let body = operation.get("requestBody").unwrap_or(&operation["responses"]["200"]);
        for field in &line[2..] {
            let schema = &body["content"]["application/json"]["schema"];
            let found = field
                .split('.')
                .fold(schema, |schema, name| &resolve(&description, schema)["properties"][name]);
            assert!(found.is_object(), "{} {} lacks {field}", line[0], line[1]);
        }
    }
}

/// Returns a report in which every optional figure is present, and every pair of an action and a
/// reason has been counted.
fn full_report() -> HostReport {
    let pairs = Action::VARIANTS.iter().flat_map(|action| {
        Reason::VARIANTS.iter().map(move |reason| (action.into(), reason.into(), 1))
    });
    let guest = GuestReport {
        name: "db".into(),
        status: Some(
            serde_json::from_str(include_str!("../../../fuzz/seeds/json/status.json")).unwrap(),
        ),
        workingset: Some([1; 3]),
        stall: Some(Duration::ZERO),
        ceiling: Some(1),
        last_decision: Some(LastDecision {
            action: "trim".into(),
            reason: "idle".into(),
            age_seconds: 1,
        }),
        decisions: pairs.collect(),
        reclaimed: vec![("trim", 1, Duration::ZERO)],
        ..GuestReport::default()
    };
    HostReport { memory: 1, guests: vec![guest], ..HostReport::default() }
}

#[test]
fn the_services_overview_has_its_released_fields() {
    let overview = serde_json::to_value(Overview::from(full_report())).unwrap();
    for field in released("overview").concat() {
        let pointer = format!("/{}", field.replace("guests.", "guests.0.").replace('.', "/"));
        assert!(
            overview.pointer(&pointer).is_some_and(|value| !value.is_null()),
            "{field}: {overview}"
        );
    }
}

#[test]
fn released_metrics_have_their_names_and_labels() {
    let page = ebb_metrics::encode_host(full_report(), Format::OpenMetrics);
    // Each series becomes its name followed by the names of its labels, as in `released.txt`.
    let series = page.lines().filter(|line| !line.starts_with('#')).map(|line| {
        let parts = line.split(' ').next().unwrap().split(['{', ',']);
        parts.map(|part| part.split('=').next().unwrap()).collect::<Vec<_>>()
    });
    let series: Vec<_> = series.collect();
    for line in released("metric") {
        assert!(series.contains(&line), "{line:?} is not in\n{page}");
    }
    for line in released("label") {
        for value in &line[1..] {
            assert!(page.contains(&format!("{}=\"{value}\"", line[0])), "{} {value}", line[0]);
        }
    }
}
