//! The dashboards and the rules, on a real Prometheus that scrapes a live run.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::time::SystemTime;

use ebb_integration_tests::lab::{self, Lab, host, program};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::{TIMEOUT, linux};
use serde_json::Value;

fn path(name: &str) -> PathBuf {
    ebb_integration_tests::environment::checkout().join("dashboards").join(name)
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn now() -> String {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().to_string()
}

pub struct Prometheus {
    _process: Running,
    port: u16,
    started: String,
    _folder: tempfile::TempDir,
}

impl Prometheus {
    /// Starts Prometheus with the shipped configuration, changed to scrape one target every second.
    pub fn start(target: u16) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        for name in ["prometheus.yml", "rules.yml"] {
            let text = fs::read_to_string(path("prometheus").join(name)).unwrap();
            let lines = text.lines().map(|line| match line.split_once("interval:") {
                Some((key, _)) => format!("{key}interval: 1s\n"),
                None if line.contains("scrape_timeout:") => String::new(),
                None => format!("{line}\n"),
            });
            fs::write(folder.path().join(name), lines.collect::<String>()).unwrap();
        }
        fs::write(folder.path().join("hosts.yml"), format!("- targets: ['127.0.0.1:{target}']"))
            .unwrap();
        let mut command = Command::new(program("prometheus"));
        command
            .current_dir(&folder)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        let process = Running::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")));
        process.expect_log("ready to receive web requests");
        Self { _process: process, port, started: now(), _folder: folder }
    }

    pub fn get(&self, route: &str, parameters: &[(&str, &str)]) -> Value {
        let mut curl = Command::new("curl");
        curl.args([
            "-sSG",
            "--noproxy",
            "*",
            &format!("http://127.0.0.1:{}/api/v1/{route}", self.port),
        ]);
        for (name, value) in parameters {
            curl.args(["--data-urlencode", &format!("{name}={value}")]);
        }
        let mut reply: Value = serde_json::from_str(&output_of(&mut curl)).unwrap();
        assert_eq!(reply["status"], "success", "{parameters:?}: {reply}");
        reply["data"].take()
    }

    /// Whether a query had a value at any time. Panics if the query is invalid, or names a metric
    /// that has never been scraped.
    fn has_data(&self, query: &str) -> bool {
        let query = query
            .replace("$instance", ".+")
            .replace("$vm", ".+")
            .replace("$__rate_interval", "15s");
        let seen = self.get("label/__name__/values", &[]);
        for name in metric_names(&query) {
            assert!(
                seen.as_array().unwrap().contains(&name.into()),
                "ebb exports no {name}, in {query}"
            );
        }
        let range = [("query", &*query), ("start", &self.started), ("end", &now()), ("step", "1s")];
        let series = self.get("query_range", &range)["result"].take();
        let mut points = series
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|series| series["values"].as_array().unwrap());
        points.any(|point| point[1] != "NaN")
    }
}

/// The metric names in a PromQL query: every word that is not a function, keyword, label, number or
/// string.
fn metric_names(query: &str) -> BTreeSet<&str> {
    const WITH_LABELS: [&str; 6] = ["by", "without", "on", "ignoring", "group_left", "group_right"];
    const KEYWORDS: [&str; 10] =
        ["and", "or", "unless", "bool", "offset", "sum", "min", "max", "avg", "count"];
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_:.".contains(c);
    let mut names = BTreeSet::new();
    let mut rest = query;
    while let Some(first) = rest.chars().next() {
        let (word, after) = rest.split_at(rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()));
        let has_arguments = after.trim_start().starts_with('(');
        let closer = match first {
            '{' => Some('}'),
            '[' => Some(']'),
            '"' => Some('"'),
            _ => (WITH_LABELS.contains(&word) && has_arguments).then_some(')'),
        };
        let is_keyword =
            KEYWORDS.contains(&word) || WITH_LABELS.contains(&word) || word.starts_with("topk");
        if first.is_ascii_alphabetic() && !has_arguments && !is_keyword {
            names.insert(word);
        }
        rest = closer
            .map_or(&rest[word.len().max(1)..], |closer| rest[1..].split_once(closer).unwrap().1);
    }
    names
}

fn panels(parent: &Value) -> Vec<&Value> {
    let children = parent["panels"].as_array().into_iter().flatten();
    children
        .flat_map(|panel| if panel["type"] == "row" { panels(panel) } else { vec![panel] })
        .collect()
}

#[test]
fn promtool_accepts_the_configuration_and_each_alert_has_a_test_and_a_paragraph() {
    let promtool = |arguments: [&str; 3]| {
        output_of(Command::new(program("promtool")).current_dir(path("prometheus")).args(arguments))
    };
    promtool(["check", "config", "prometheus.yml"]);
    promtool(["test", "rules", "rules.test.yml"]);
    let read = |name| fs::read_to_string(path(name)).unwrap();
    let rules = read("prometheus/rules.yml");
    let tests = read("prometheus/rules.test.yml");
    let page = read("../docs/monitoring.md");
    let alerts: Vec<_> =
        rules.lines().filter_map(|line| Some(line.split_once("- alert: ")?.1)).collect();
    assert!(alerts.len() >= 5);
    for alert in alerts {
        assert!(
            tests.contains(&format!("alertname: {alert}"))
                && page.contains(&format!("# {alert}\n")),
            "{alert}"
        );
    }
    assert_eq!(
        metric_names(r#"sum by (vm) (rate(a_total{x="y"}[5m])) / on (vm) b:c > 1e3"#),
        ["a_total", "b:c"].into()
    );
}

#[test]
fn lab_every_panel_and_rule_works_on_the_suite_in_its_direct_mode() {
    let mut lab = Lab { metrics_port: Some(free_port()), ..Lab::default() };
    lab.root.add_program("/bin/overcommit", crate::overcommit::SUITE.as_ref());
    lab.root.add_kernel(lab::Kernel::Cloud);
    lab.root.add(linux::INITRAMFS, linux::root_with_redis().archive());
    let prometheus = Prometheus::start(lab.metrics_port.unwrap());
    let mut shell = lab.start();
    shell.run(&format!("{}; {}", host::ADD_SWAP, host::ADD_CGROUP));
    // Each script runs the suite in a delegated cgroup, as `systemd-run --scope -p Delegate=yes`
    // would.
    for scenarios in ["bursts", "stampede linux --modes service"] {
        let script = format!(
            "mkdir /sys/fs/cgroup/scope; echo 0 >/sys/fs/cgroup/scope/cgroup.procs
             exec overcommit {scenarios} --short --cgroup . --metrics-addr {}",
            lab::METRICS_ADDRESS
        );
        let ended = shell.try_run(&script, 2 * TIMEOUT);
        assert_eq!(ended.status, Some(0), "{}{}", ended.stdout, ended.stderr);
        println!("{}", ended.stdout);
        shell.run("cd /sys/fs/cgroup; rmdir scope/suite-*.ebb scope");
    }

    for name in ["fleet", "host", "guest"] {
        let dashboard: Value =
            serde_json::from_slice(&fs::read(path(&format!("grafana/{name}.json"))).unwrap())
                .unwrap();
        assert!(panels(&dashboard).len() >= 6);
        for panel in panels(&dashboard) {
            assert_eq!(panel["datasource"]["uid"], "${datasource}", "{}", panel["title"]);
            let queries = panel["targets"]
                .as_array()
                .unwrap()
                .iter()
                .map(|target| target["expr"].as_str().unwrap());
            assert_ne!(
                queries.filter(|query| prometheus.has_data(query)).count(),
                0,
                "{name}: {}",
                panel["title"]
            );
        }
        let variables = dashboard["templating"]["list"].as_array().unwrap();
        for variable in variables.iter().filter(|variable| variable["type"] == "query") {
            let query = variable["query"].as_str().or(variable["query"]["query"].as_str()).unwrap();
            let selector =
                query.strip_prefix("label_values(").and_then(|rest| rest.rsplit_once(','));
            assert!(prometheus.has_data(selector.unwrap().0), "{query}");
        }
    }
    let groups = prometheus.get("rules", &[])["groups"].take();
    let rules: Vec<_> = groups
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|group| group["rules"].as_array().unwrap())
        .collect();
    assert!(rules.len() >= 5);
    for rule in rules {
        let has_data = prometheus.has_data(rule["query"].as_str().unwrap());
        assert!(rule["health"] == "ok" && (has_data || rule["type"] == "alerting"), "{rule}");
    }
}
