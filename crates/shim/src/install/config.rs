//! Adding the runtime to containerd's configuration file, and keeping all else in it as it is written.

use anyhow::{Context, bail, ensure};
use toml_edit::{DocumentMut, Item, Table, TableLike, value};

use crate::RUNTIME_TYPE;

/// The name by which the RuntimeClass asks for it.
const HANDLER: &str = "ebb";

/// Returns the new text, or `None` if the file has the runtime already. `old` is `None` if there is no file.
pub fn with_runtime(old: Option<&str>) -> anyhow::Result<Option<String>> {
    let mut document: DocumentMut = old.unwrap_or("version = 2\n").parse()?;
    let plugin = match document.get("version").map_or(Some(1), Item::as_integer) {
        Some(1) => "cri",
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(3..) => "io.containerd.cri.v1.runtime",
        _ => bail!("its version is not valid"),
    };
    let disabled = document.get("disabled_plugins").and_then(Item::as_array).into_iter().flatten();
    ensure!(
        disabled.filter_map(|name| name.as_str()).all(|name| name != plugin && name != "cri"),
        "it turns the CRI plugin off, which Kubernetes needs"
    );
    let path = ["plugins", plugin, "containerd", "runtimes"];
    let runtimes =
        path.into_iter().try_fold(document.as_table_mut() as &mut dyn TableLike, child)?;
    if runtimes.contains_key(HANDLER) {
        return Ok(None);
    }
    // containerd drops its built-in runtime once the file names any.
    if runtimes.is_empty() {
        child(runtimes, "runc")?.insert("runtime_type", value("io.containerd.runc.v2"));
    }
    let own = child(runtimes, HANDLER)?;
    own.insert("runtime_type", value(RUNTIME_TYPE));
    own.insert("privileged_without_host_devices", value(true));
    Ok(Some(document.to_string()))
}

/// The table with this name, which is added if it is missing.
fn child<'a>(parent: &'a mut dyn TableLike, name: &str) -> anyhow::Result<&'a mut dyn TableLike> {
    if !parent.contains_key(name) {
        let mut table = Table::new();
        table.set_implicit(true);
        parent.insert(name, Item::Table(table));
    }
    parent
        .get_mut(name)
        .and_then(Item::as_table_like_mut)
        .with_context(|| format!("{name:?} is not a table"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the runtimes that a file has under this plugin.
    fn runtimes(text: &str, plugin: &str) -> Vec<String> {
        let file: toml::Table = text.parse().unwrap();
        file["plugins"][plugin]["containerd"]["runtimes"]
            .as_table()
            .unwrap()
            .keys()
            .cloned()
            .collect()
    }

    #[test]
    fn the_runtime_is_added_once_where_each_version_looks_for_it() {
        for (old, plugin, other) in [
            (None, "io.containerd.grpc.v1.cri", "runc"),
            (Some(""), "cri", "runc"),
            (
                Some(
                    "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.crun]\n",
                ),
                "io.containerd.cri.v1.runtime",
                "crun",
            ),
            (Some("[plugins.cri]\ncontainerd = { runtimes = { crun = {} } }\n"), "cri", "crun"),
        ] {
            let new = with_runtime(old).unwrap().unwrap();
            let mut expected = ["ebb", other];
            expected.sort();
            assert_eq!(runtimes(&new, plugin), expected, "{new}");
            assert_eq!(with_runtime(Some(&new)).unwrap(), None);
        }
    }

    #[test]
    fn the_rest_of_the_file_stays_as_it_is_written() {
        let old = "# Ours.\nversion   = 2\n\n[plugins]\n  [plugins.\"io.containerd.grpc.v1.cri\"] # Keep.\n    sandbox_image = 'pause'\n";
        assert!(with_runtime(Some(old)).unwrap().unwrap().starts_with(old));
        assert!(
            with_runtime(Some("disabled_plugins = ['cri']"))
                .unwrap_err()
                .to_string()
                .contains("CRI plugin")
        );
    }
}
