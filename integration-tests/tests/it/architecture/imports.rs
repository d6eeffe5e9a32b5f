//! Checks that the files of a crate import each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use ebb_integration_tests::product::cargo_metadata;
use syn::visit::{self, Visit};

/// The path of a module or an item, from the root of its crate.
type ItemPath = Vec<String>;

/// The modules of one crate, and the paths that they mention.
#[derive(Default)]
struct Crate {
    /// The modules that have a file of their own.
    files: BTreeMap<ItemPath, PathBuf>,
    /// For each name that a `use` brings into a module, the path that it stands for.
    aliases: BTreeMap<ItemPath, ItemPath>,
    /// Each path in the code, with the module that mentions it.
    mentions: Vec<(ItemPath, ItemPath)>,
    /// The module that is being read, and the folder of its children.
    module: ItemPath,
    folder: PathBuf,
}

impl Crate {
    fn read(root: &Path) -> Self {
        let mut this = Self { folder: root.parent().unwrap().into(), ..Self::default() };
        this.read_file(root);
        this
    }

    fn read_file(&mut self, file: &Path) {
        self.files.insert(self.module.clone(), file.into());
        self.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
    }

    /// Records a path as it is written in the current module, and returns it as a path from the root.
    fn mention(&mut self, written: &[String]) -> ItemPath {
        let mut path = self.module.clone();
        for name in written {
            match name.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(name.clone()),
            }
        }
        self.mentions.push((self.module.clone(), path.clone()));
        path
    }

    fn read_use(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let extended = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, alias) = match tree {
            syn::UseTree::Path(path) => return self.read_use(&extended(&path.ident), &path.tree),
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.read_use(prefix, tree));
            }
            syn::UseTree::Glob(_) => return drop(self.mention(prefix)),
            syn::UseTree::Name(name) => (&name.ident, &name.ident),
            syn::UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let target = self.mention(&extended(name));
        let alias = [&self.module[..], &[alias.to_string()]].concat();
        // `use anyhow::anyhow` seems to define a name in terms of itself.
        if !target.starts_with(&alias) {
            self.aliases.insert(alias, target);
        }
    }

    /// The module whose file defines `path`, after following re-exports.
    fn file_of(&self, path: &[String]) -> ItemPath {
        let length = (0..=path.len()).rfind(|&n| self.files.contains_key(&path[..n])).unwrap();
        match path.get(..=length).and_then(|name| self.aliases.get(name)) {
            Some(target) => self.file_of(&[target, &path[length + 1..]].concat()),
            None => path[..length].to_vec(),
        }
    }

    /// The imports that are part of a cycle. Those between a module and its descendants do not count.
    fn cyclic_imports(&self) -> Vec<String> {
        let imports: BTreeSet<_> = (self.mentions.iter())
            .map(|(module, path)| (self.file_of(module), self.file_of(path)))
            .filter(|(from, to)| !from.starts_with(to) && !to.starts_with(from))
            .collect();
        let reaches = |start: &ItemPath, goal: &ItemPath| {
            let mut seen = BTreeSet::new();
            let mut pending = vec![start];
            while let Some(file) = pending.pop() {
                let imported = imports.iter().filter(|(from, _)| from == file).map(|(_, to)| to);
                pending.extend(imported.filter(|&to| seen.insert(to)));
            }
            seen.contains(goal)
        };
        let cyclic = imports.iter().filter(|(from, to)| reaches(to, from));
        let name = |module: &ItemPath| self.files[module].display();
        cyclic.map(|(from, to)| format!("{} imports {}", name(from), name(to))).collect()
    }
}

impl Visit<'_> for Crate {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let name = item.ident.to_string();
        self.folder.push(&name);
        self.module.push(name);
        if item.content.is_some() {
            visit::visit_item_mod(self, item);
        } else {
            let files = [self.folder.with_extension("rs"), self.folder.join("mod.rs")];
            self.read_file(files.iter().find(|file| file.exists()).unwrap());
        }
        self.module.pop();
        self.folder.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.read_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Vec<_> = path.segments.iter().map(|name| name.ident.to_string()).collect();
        self.mention(&names);
        visit::visit_path(self, path);
    }
}

#[test]
fn no_files_import_each_other_apart_from_a_module_and_its_children() {
    let metadata = cargo_metadata();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let ours = packages.filter(|package| package["source"].is_null());
    let targets = ours.flat_map(|package| package["targets"].as_array().unwrap());
    let roots = targets.filter(|target| target["kind"][0] != "custom-build");
    let crates: Vec<_> =
        roots.map(|target| Crate::read(target["src_path"].as_str().unwrap().as_ref())).collect();
    assert!(crates.iter().map(|found| found.files.len()).sum::<usize>() > 400);
    let cyclic: Vec<_> = crates.iter().flat_map(Crate::cyclic_imports).collect();
    assert!(cyclic.is_empty(), "{cyclic:#?}");
}

#[test]
fn a_cycle_is_found_through_a_re_export_and_a_path_in_an_expression() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("lib.rs", "mod a; mod b; mod c; mod d; pub use a::A;"),
        ("a.rs", "use crate::b::{self, B}; pub struct A;"),
        ("b.rs", "pub struct B; fn f() { super::c::g() }"),
        ("c.rs", "use crate::A; pub fn g() {}"),
        ("d.rs", "use crate::A; mod tests { use super::*; }"),
    ];
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let found = Crate::read(&folder.path().join("lib.rs")).cyclic_imports().join(", ");
    let found = found.replace(&format!("{}/", folder.path().display()), "");
    assert_eq!(found, "a.rs imports b.rs, b.rs imports c.rs, c.rs imports a.rs");
}
