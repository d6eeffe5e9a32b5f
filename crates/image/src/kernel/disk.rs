//! The disk with all of a kernel's modules: an EROFS image of `/lib/modules/RELEASE`, which every
//! guest of that kernel mounts.

use std::collections::BTreeMap;
use std::path::Path;

use ebb_units::Size;

use super::files::Files;
use super::modules::{BUILT_IN_LIST, dependencies, fields, module_name, unpack};
use super::trie;
use crate::attributes::Attributes;
use crate::cache::Cache;
use crate::folder;
use crate::progress::Progress;
use crate::store::Store;
use crate::tree::{Kind, Node, Tree};
use crate::unpacked::Unpacked;

/// The index that `depmod` writes when a kernel is installed, and again whenever a module changes.
pub const DEPENDENCY_INDEX: &str = "modules.dep";
const STEP: &str = "packing the modules of the kernel";
const LIMIT: Size = Size::mib(16 << 10);

fn empty(cache: &Cache) -> anyhow::Result<Unpacked> {
    Ok(Unpacked { tree: Tree::default(), store: Store::new(cache.unnamed_file()?, LIMIT) })
}

/// Packs the folder of an installed kernel as it is.
pub fn of_installed(
    root: &Path,
    cache: &Cache,
    progress: &dyn Progress,
) -> anyhow::Result<Unpacked> {
    progress.begin(STEP, 0);
    let entries = folder::list(&root.canonicalize()?, &cache.path().metadata()?)?;
    let mut disk = empty(cache)?;
    folder::add(&mut disk.tree, &mut disk.store, &entries, progress)?;
    disk.store.seal()?;
    Ok(disk)
}

/// Packs the modules of a kernel that is not installed, with the indexes that `depmod` would make.
pub fn of_files(files: &Files, cache: &Cache, progress: &dyn Progress) -> anyhow::Result<Unpacked> {
    progress.begin(STEP, 0);
    let mut disk = empty(cache)?;
    let mut add = |name: &str, bytes: &[u8]| {
        progress.advance(bytes.len() as u64)?;
        let kind = Kind::File(disk.store.add(bytes, bytes.len() as u64)?);
        let attributes = Attributes { mode: 0o644, ..Attributes::default() };
        disk.tree.add(name.as_bytes(), Node { kind, attributes })
    };
    let mut index = Index::default();
    for (name, file_name) in files.names().filter_map(|file| Some((module_name(file)?, file))) {
        let packed = files.read(file_name)?;
        let module = unpack(file_name, &packed)?;
        let path = format!("kernel/{file_name}");
        add(&path, &packed)?;
        index.aliases.extend(fields(&module, "alias").map(|alias| (alias.into(), name.clone())));
        index.modules.insert(name, Module { path, dependencies: dependencies(&module).collect() });
    }
    let built_in = files.read(BUILT_IN_LIST).unwrap_or_default();
    add(BUILT_IN_LIST, &built_in)?;
    for (name, bytes) in index.files(&String::from_utf8_lossy(&built_in))? {
        add(name, &bytes)?;
    }
    disk.store.seal()?;
    Ok(disk)
}

struct Module {
    path: String,
    dependencies: Vec<String>,
}

#[derive(Default)]
struct Index {
    modules: BTreeMap<String, Module>,
    /// Each alias, with the name of its module.
    aliases: Vec<(String, String)>,
}

impl Index {
    /// The index files, as text for the init and BusyBox, and in binary for kmod.
    fn files(&self, built_in: &str) -> anyhow::Result<[(&'static str, Vec<u8>); 6]> {
        let lines: Vec<_> =
            self.modules.keys().map(|name| (name.clone(), self.dependency_line(name))).collect();
        let dependencies: String = lines.iter().map(|(_, line)| format!("{line}\n")).collect();
        let aliases: String =
            self.aliases.iter().map(|(alias, name)| format!("alias {alias} {name}\n")).collect();
        // kmod looks an alias up with `_` for `-`. Inside brackets, a `-` stands for a range.
        let normalized = self.aliases.iter().map(|(alias, name)| {
            let (plain, pattern) = alias.split_at(alias.find('[').unwrap_or(alias.len()));
            (plain.replace('-', "_") + pattern, name.clone())
        });
        let built_in = built_in.lines().filter_map(module_name).map(|name| (name, String::new()));
        Ok([
            (DEPENDENCY_INDEX, dependencies.into()),
            ("modules.alias", aliases.into()),
            ("modules.dep.bin", trie::encode(lines)?),
            ("modules.alias.bin", trie::encode(normalized.collect())?),
            ("modules.builtin.bin", trie::encode(built_in.collect())?),
            ("modules.symbols.bin", trie::encode(Vec::new())?),
        ])
    }

    /// A module's path, and then those of all that it needs, with the most basic last.
    fn dependency_line(&self, name: &str) -> String {
        let mut order = Vec::new();
        self.visit(name, &mut Vec::new(), &mut order);
        let own = order.pop().unwrap_or_default();
        order.iter().rev().fold(format!("{own}:"), |line, path| line + " " + path)
    }

    /// Appends the path of a module to `order`, after those of its dependencies.
    fn visit<'a>(&'a self, name: &'a str, seen: &mut Vec<&'a str>, order: &mut Vec<&'a str>) {
        if let Some(module) = self.modules.get(name).filter(|_| !seen.contains(&name)) {
            seen.push(name);
            module.dependencies.iter().for_each(|name| self.visit(name, seen, order));
            order.push(&module.path);
        }
    }
}
