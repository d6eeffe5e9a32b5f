//! cri-tools' validation suite, under runc and under ebb.

use std::collections::BTreeMap;

use ebb_integration_tests::report::{Goal, Section};
use serde_json::Value;

use crate::both;
use crate::node::{Node, RUNTIMES, prepared};

pub fn run() -> Section {
    let results = both(RUNTIMES, outcomes);
    let mut section = Section::new("critest");
    for (runtime, outcomes) in &results {
        for state in ["passed", "failed", "skipped"] {
            let count = outcomes.values().filter(|outcome| outcome.state == state).count();
            section.add(state, runtime, count as f64);
        }
    }
    let [(_, of_runc), (_, of_ebb)] = &results;
    let mut counts = [0.0; 2];
    for (name, reference) in of_runc {
        let own = &of_ebb[name];
        match (reference.state.as_str(), own.state.as_str()) {
            ("passed", "passed") => counts[0] += 1.0,
            ("passed", _) => {
                counts[1] += 1.0;
                println!("- only runc passes \"{name}\": {}", own.message);
            }
            ("failed", state) => {
                println!("- runc fails \"{name}\" ({state} under ebb): {}", reference.message)
            }
            _ => {}
        }
    }
    let [common, only_runc] = counts;
    section.target(
        "of the cases that runc passes, % that ebb does",
        100.0 * common / (common + only_runc),
        Goal::AtLeast(90.0),
    );
    section
}

struct Outcome {
    state: String,
    /// The start of a failure's message.
    message: String,
}

/// The outcome of each case, by its name.
fn outcomes(runtime: &str) -> BTreeMap<String, Outcome> {
    let mut lab = Node::lab(3072);
    lab.root.add_program("/bin/critest", &prepared("critest"));
    let mut node = Node::start(lab, ".");
    let report = node.run(&format!(
        "install-ebb
         critest --runtime-endpoint unix:///run/containerd/containerd.sock --runtime-handler {runtime} \
             --ginkgo.json-report /report.json >/critest.log 2>&1 || true
         cat /report.json"
    ));
    node.check_nothing_is_left();
    let report: Value = serde_json::from_str(&report).unwrap();
    let cases = report[0]["SpecReports"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|case| case["LeafNodeType"] == "It");
    let describe = |case: &Value| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let contexts = case["ContainerHierarchyTexts"].as_array().into_iter().flatten();
        let name: Vec<_> = contexts.chain([&case["LeafNodeText"]]).map(text).collect();
        let message =
            text(&case["Failure"]["Message"]).replace('\n', " ").chars().take(300).collect();
        (name.join(" / "), Outcome { state: text(&case["State"]), message })
    };
    cases.map(describe).collect()
}
