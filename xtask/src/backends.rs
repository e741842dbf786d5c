//! Checks that no code of tensor-graph outside `backend/` names a backend.
//!
//! It reads tokens, so comments may mention a device, and macro bodies are covered too.

use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::Result;

/// Words that only a backend uses. Each matches one word of an identifier, in any case.
const BACKEND_WORDS: [&str; 8] =
    ["cuda", "cudarc", "cublas", "cudnn", "nvrtc", "wgpu", "wgsl", "gpu"];
/// The word `cpu` also means a hardware thread, so the CPU backend is recognized by these names.
const CPU_BACKEND_NAMES: [&str; 5] = ["cpu", "Cpu", "is_cpu", "CpuBackend", "CpuRuntime"];

/// Describes each violation in the Rust files under `directory`.
pub(crate) fn find_violations(directory: &Path) -> Result<Vec<String>> {
    let mut violations = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() && !path.ends_with("src/backend") {
            violations.extend(find_violations(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let names = find_backend_names(fs::read_to_string(&path)?.parse()?);
            let describe = |name| format!("{} names a backend: {name}", path.display());
            violations.extend(names.into_iter().map(describe));
        }
    }
    violations.dedup();
    Ok(violations)
}

/// Returns the identifiers and the feature names in `tokens` that name a backend.
fn find_backend_names(tokens: TokenStream) -> Vec<String> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut names = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let is_in_path = || {
            let neighbors = [index.wrapping_sub(1), index + 1].map(|index| tokens.get(index));
            neighbors.into_iter().flatten().any(|neighbor| neighbor.to_string() == ":")
        };
        match token {
            TokenTree::Group(group) => {
                let is_attribute = group.delimiter() == Delimiter::Bracket;
                let first = group.stream().into_iter().next();
                if !(is_attribute && first.is_some_and(|first| first.to_string() == "doc")) {
                    names.extend(find_backend_names(group.stream()));
                }
            }
            // A local variable may be named `cpu`.
            TokenTree::Ident(name) if name == "cpu" && !is_in_path() => {}
            TokenTree::Ident(name) if is_backend_name(&name.to_string()) => {
                names.push(name.to_string());
            }
            TokenTree::Literal(text)
                if BACKEND_WORDS.contains(&text.to_string().trim_matches('"')) =>
            {
                names.push(text.to_string());
            }
            _ => {}
        }
    }
    names
}

fn is_backend_name(identifier: &str) -> bool {
    let mut words = String::new();
    let mut previous = '_';
    for letter in identifier.chars() {
        if letter.is_uppercase() && previous.is_lowercase() {
            words.push('_');
        }
        words.push(letter.to_ascii_lowercase());
        previous = letter;
    }
    CPU_BACKEND_NAMES.contains(&identifier)
        || words.split('_').any(|word| BACKEND_WORDS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_messages_and_hardware_threads_are_allowed() {
        for code in [
            "/// Runs with the feature `cuda`.\n fn f() {} // See cuda::Executor.",
            "#[doc(alias = \"cuda\")] fn f() { bail!(\"the cuda device is lost\") }",
            "mod cpu_affinity; fn f(set: CpuSet) { (0..MAX_CPUS).map(|cpu| set.is_set(cpu)); }",
        ] {
            assert_eq!(find_backend_names(code.parse().unwrap()), [""; 0], "{code}");
        }
    }

    #[test]
    fn modules_types_features_and_macro_bodies_are_reported() {
        for (code, expected) in [
            ("use crate::backend::cuda::Executor;", "cuda"),
            ("use crate::backend::cpu::Executor;", "cpu"),
            ("fn f(_: CudaBackend) {}", "CudaBackend"),
            ("const MAX_WGPU_BINDINGS: usize = 8;", "MAX_WGPU_BINDINGS"),
            ("#[cfg(feature = \"cuda\")] fn f() {}", "\"cuda\""),
            ("fn f() { assert!(!device.is_cpu()); }", "is_cpu"),
        ] {
            assert_eq!(find_backend_names(code.parse().unwrap()), [expected], "{code}");
        }
    }

    #[test]
    fn backend_directory_would_fail_the_check() {
        let directory = crate::cargo::workspace_root().join("crates/graph/src/backend");
        let violations = find_violations(&directory).unwrap();
        assert!(violations.iter().any(|line| line.ends_with("names a backend: CudaRuntime")));
    }
}
