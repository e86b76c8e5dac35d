//! The gateway's modules form layers: each imports only from the layers below it.

use std::fs;
use std::path::{Path, PathBuf};

/// The lowest first. Modules of one layer do not import each other.
const LAYERS: &[&[&str]] = &[
    &["config"],
    &["util"],
    &["alerts", "buffer", "cache", "certificates", "faults", "jobs", "jwt", "spans"],
    &["dependency", "stores"],
    &["rate_limit", "sockets"],
    &["upstream"],
    &["runtime_config"],
    &["fuzzing", "lint", "state"],
    &["downstream"],
    &["proxy"],
    &["control", "explain", "server"],
    &["admin"],
    &["process"],
];

#[track_caller]
fn get_layer(module: &str) -> usize {
    let Some(layer) = LAYERS.iter().position(|modules| modules.contains(&module)) else {
        panic!("the module `{module}` is in no layer; add it to LAYERS");
    };
    layer
}

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        let is_source = path.extension().is_some_and(|extension| extension == "rs");
        return is_source.then(|| path.to_owned()).into_iter().collect();
    }
    let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|entry| list_source_files(&entry)).collect()
}

/// The top-level module of each path in `source` that starts with `root`, as in `root::{a::B, c}`.
fn list_imported_modules<'a>(source: &'a str, root: &str) -> Vec<&'a str> {
    let read_identifier = |text: &'a str| {
        text.trim_start().split(|letter: char| !letter.is_alphanumeric() && letter != '_').next()
    };
    let mut modules = Vec::new();
    for path in source.split(root).skip(1) {
        modules.extend(read_identifier(path));
        let mut depth = 0;
        for (index, letter) in path.char_indices() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(letter, '{' | ',') {
                modules.extend(read_identifier(&path[index + 1..]));
            }
        }
    }
    modules.retain(|module| !module.is_empty());
    modules
}

#[test]
fn grouped_and_inline_paths_are_found() {
    let source = "use crate::{a::{B, C}, d,\n}; fn f() { crate::e::g(); }";
    assert_eq!(list_imported_modules(source, "crate::"), ["a", "d", "e"]);
}

#[test]
fn each_module_imports_only_from_lower_layers() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut violations = Vec::new();
    for file in list_source_files(&source_directory) {
        let relative_path = file.strip_prefix(&source_directory).unwrap().with_extension("");
        let segments: Vec<_> = relative_path.iter().filter(|segment| *segment != "mod").collect();
        let module = segments[0].to_str().unwrap();
        if module == "lib" {
            continue;
        }
        let source = fs::read_to_string(&file).unwrap();
        // Inside a test module, `super` names the file itself.
        let before_tests = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut imports = list_imported_modules(&source, "crate::");
        imports.extend(list_imported_modules(before_tests, &"super::".repeat(segments.len())));
        for imported in imports {
            if imported != module && get_layer(imported) >= get_layer(module) {
                violations.push(format!("{} imports {imported}", relative_path.display()));
            }
        }
    }
    assert_eq!(violations, [""; 0]);
}
