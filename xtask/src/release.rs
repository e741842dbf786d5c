//! Checks that programs which follow the last release's documentation still work, by running the code
//! blocks of its manual and rustdoc against the current crates.

use std::fs;
use std::path::Path;

use crate::cargo::{Features, capture_stdout, create_command, run_command};
use crate::layers::LAYERS;
use crate::{Result, ensure};

/// The commit of the last release.
const RELEASE: &str = "80a588d5483f5bc161b0cc2e4dcde971ce479969";

/// The upgrade steps of docs/changelog.md that apply to the released code blocks, as replacements.
const UPGRADE_STEPS: &[(&str, &str)] = &[];

/// The crates that the code blocks use besides the project's own.
const EXTERNAL_CRATES: [&str; 2] = ["ndarray", "tempfile"];

pub(crate) fn run_released_doctests(features: &Features) -> Result {
    let directory = tempfile::tempdir()?;
    let mut source = String::new();
    let mut pages = read_released_pages()?;
    pages.retain(|(_, page)| features.all_features || !page.contains("World::"));
    for (name, mut page) in pages {
        for (old, new) in UPGRADE_STEPS {
            page = page.replace(old, new);
        }
        fs::write(directory.path().join(format!("{name}.md")), page)?;
        source += &format!("#[doc = include_str!(\"{name}.md\")]\nmod {name} {{}}\n");
    }
    let crate_root = directory.path().join("release.rs");
    fs::write(&crate_root, source)?;

    let mut rustdoc = create_command("rustdoc", "--test --edition 2024");
    for artifact in features.build_artifacts("--example digits")? {
        let name = artifact["target"]["name"].as_str().unwrap_or_default();
        let is_used = LAYERS.contains(&&*name.replace('_', "-")) || EXTERNAL_CRATES.contains(&name);
        let files = artifact["filenames"].as_array().into_iter().flatten();
        for file in files.filter_map(|file| file.as_str()) {
            let parent = Path::new(file).parent().ok_or("an artifact has no directory")?;
            rustdoc.arg(format!("-Ldependency={}", parent.display()));
            if is_used && (file.ends_with(".rlib") || file.ends_with(".rmeta")) {
                rustdoc.arg(format!("--extern={name}={file}"));
            }
        }
    }
    eprintln!("$ rustdoc --test");
    ensure(
        rustdoc.arg(crate_root).status()?.success(),
        "code from the released documentation fails",
    )
}

/// Returns a module name and the Markdown of each manual page and each source file's rustdoc.
fn read_released_pages() -> Result<Vec<(String, String)>> {
    let git = |arguments: &str| create_command("git", &format!("{arguments} {RELEASE}"));
    if run_command(&mut git("cat-file -e")).is_err() {
        // A shallow clone does not have the commit.
        run_command(&mut git("fetch --depth 1 origin"))?;
    }
    let archive = capture_stdout(&mut git("archive"))?;
    let mut pages = Vec::new();
    for entry in tar::Archive::new(&archive[..]).entries()? {
        let entry = entry?;
        let path = entry.path()?.display().to_string();
        let is_manual = path == "README.md" || (path.starts_with("docs/") && path.ends_with(".md"));
        let is_library =
            path.starts_with("crates/") && path.contains("/src/") && path.ends_with(".rs");
        if is_manual || is_library {
            let text = std::io::read_to_string(entry)?;
            let name = path.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_lowercase();
            pages.push((name, if is_manual { text } else { extract_rustdoc(&text) }));
        }
    }
    pages.retain(|(_, page)| page.contains("```"));
    Ok(pages)
}

/// Returns the doc comments of `source` as Markdown, with an empty line for each other line.
fn extract_rustdoc(source: &str) -> String {
    let extract_line = |line: &str| {
        let line = line.trim_start();
        let text = line.strip_prefix("///").or(line.strip_prefix("//!")).unwrap_or_default();
        format!("{}\n", text.strip_prefix(' ').unwrap_or(text))
    };
    source.lines().map(extract_line).collect()
}
