//! Checks the rule that a crate depends only on the layers below it, even in its tests.

use std::fs;

use serde_json::Value;

use crate::{Result, backends, cargo, modules};

/// The library crates, lowest first. Every other workspace member is above them all.
pub(crate) const LAYERS: [&str; 4] = ["tensor-core", "tensor-ops", "tensor-graph", "tensor-io"];

pub(crate) fn check_layers() -> Result {
    let metadata = cargo::capture_stdout(&mut cargo::create_cargo_command(
        "metadata --format-version 1 --no-deps",
    ))?;
    let mut violations = find_violations(&serde_json::from_slice(&metadata)?);
    let source = cargo::workspace_root().join("crates/graph/src");
    violations
        .extend(modules::find_violations(&|file| fs::read_to_string(source.join(file)).ok())?);
    violations.extend(backends::find_violations(&source)?);
    if violations.is_empty() { Ok(()) } else { Err(violations.join("\n").into()) }
}

/// Describes each violation of the rule in the output of `cargo metadata`.
fn find_violations(metadata: &Value) -> Vec<String> {
    let members = as_json_array(&metadata["packages"]);
    let mut violations = Vec::new();
    for (level, layer) in LAYERS.into_iter().enumerate() {
        // Without this, renaming a crate would switch its check off.
        let Some(package) = members.iter().find(|member| member["name"] == layer) else {
            violations.push(format!("the layer {layer} is not in the workspace"));
            continue;
        };
        for dependency in as_json_array(&package["dependencies"]) {
            let name = dependency["name"].as_str().unwrap_or_default();
            let is_member = members.iter().any(|member| member["name"] == name);
            if is_member && !LAYERS[..=level].contains(&name) {
                let kind = dependency["kind"].as_str().unwrap_or("normal");
                violations.push(format!("{layer} has a {kind} dependency on the higher {name}"));
            }
        }
    }
    violations
}

fn as_json_array(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the violations of a workspace whose only dependency is the given one.
    fn find_violations_for(from: &str, to: &str, kind: Option<&str>) -> Vec<String> {
        let package = |name| {
            let dependencies = (name == from).then(|| json!([{"name": to, "kind": kind}]));
            json!({"name": name, "dependencies": dependencies})
        };
        let packages: Vec<_> = LAYERS.into_iter().chain(["benches"]).map(package).collect();
        find_violations(&json!({"packages": packages}))
    }

    #[test]
    fn lower_layers_and_outside_crates_are_allowed() {
        for (from, to) in
            [("tensor-io", "tensor-core"), ("tensor-core", "half"), ("benches", "tensor-io")]
        {
            assert_eq!(find_violations_for(from, to, None), [""; 0]);
        }
    }

    #[test]
    fn every_kind_of_upward_dependency_is_reported() {
        for (from, to, kind, kind_name) in [
            ("tensor-core", "tensor-ops", None, "normal"),
            ("tensor-graph", "tensor-io", Some("dev"), "dev"),
            ("tensor-io", "benches", Some("build"), "build"),
        ] {
            let expected = format!("{from} has a {kind_name} dependency on the higher {to}");
            assert_eq!(find_violations_for(from, to, kind), [expected]);
        }
    }

    #[test]
    fn missing_layers_are_violations() {
        assert_eq!(find_violations(&json!({"packages": []})).len(), LAYERS.len());
    }
}
