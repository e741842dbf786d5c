//! Checks that a top-level module of tensor-graph uses only those below it, and that its
//! `lib.rs` only declares and re-exports.
//!
//! It reads tokens and not syntax, so it also covers macro bodies.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::Result;

/// The modules, lowest first.
const MODULE_ORDER: [&str; 15] = [
    "origin",
    "error",
    "ir",
    "params",
    "interpret",
    "expr",
    "transform",
    "solvers",
    "optimize",
    "plan",
    "backend",
    "program",
    "train",
    "pretrained",
    "prelude",
];

/// Describes each violation of the rule. `read` returns a file of the source directory.
pub(crate) fn find_violations(read: &dyn Fn(&Path) -> Option<String>) -> Result<Vec<String>> {
    let mut visitor =
        Visitor { read, origins: HashMap::new(), uses: Vec::new(), violations: Vec::new() };
    let root = ModuleLocation { file: "lib.rs".into(), path: Vec::new() };
    for item in split_items(&visitor.read_tokens(&root.file)?) {
        visitor.visit_root_item(&root, item)?;
    }
    let Visitor { origins, uses, mut violations, .. } = visitor;
    let level = |module: &str| MODULE_ORDER.iter().position(|listed| *listed == module);
    for (ModuleLocation { file, path }, name) in uses {
        let file = file.display();
        match origins.get(&name) {
            None => violations.push(format!("{file} uses crate::{name}, whose module is unknown")),
            Some(origin) if level(origin) > level(&path[0]) => {
                violations
                    .push(format!("{file} uses crate::{name}, of the higher module {origin}"));
            }
            Some(_) => {}
        }
    }
    violations.dedup();
    Ok(violations)
}

/// A module, and the file that holds its text.
#[derive(Clone)]
struct ModuleLocation {
    file: PathBuf,
    path: Vec<String>,
}

struct Visitor<'a> {
    read: &'a dyn Fn(&Path) -> Option<String>,
    /// For each name in the crate's root, the top-level module or other crate that it comes from.
    origins: HashMap<String, String>,
    /// Where each name of the root is used.
    uses: Vec<(ModuleLocation, String)>,
    violations: Vec<String>,
}

impl Visitor<'_> {
    fn read_tokens(&self, file: &Path) -> Result<Vec<TokenTree>> {
        let text = (self.read)(file).ok_or_else(|| format!("cannot read {}", file.display()))?;
        Ok(text.parse::<TokenStream>()?.into_iter().collect())
    }

    fn visit_root_item(&mut self, root: &ModuleLocation, item: Item) -> Result {
        let words: Vec<_> = item.rest.iter().map(TokenTree::to_string).collect();
        match (words.first().map(String::as_str), item.rest) {
            (Some("use"), [_, tree @ ..]) => self.record_re_exports(tree, None),
            (Some("mod"), [_, name, end]) => {
                let name = name.to_string();
                if !MODULE_ORDER.contains(&&*name) {
                    self.violations
                        .push(format!("the module {name} is missing from the module order"));
                }
                let only_uses =
                    |body: Vec<_>| split_items(&body).all(|item| item.starts_with("use"));
                if !group_contents(end).is_none_or(only_uses) {
                    self.violations.push(format!("lib.rs holds the code of the module {name}"));
                }
                self.origins.insert(name.clone(), name);
                self.visit_item(root, item)?;
            }
            _ => {
                let start = words[..words.len().min(2)].join(" ");
                self.violations
                    .push(format!("lib.rs may only declare and re-export, not `{start}`"));
            }
        }
        Ok(())
    }

    /// Records the names that a `use` in the root imports. `origin` is their first path segment.
    fn record_re_exports(&mut self, tree: &[TokenTree], origin: Option<&str>) {
        for path in tree.split(|token| is_token(token, ",") || is_token(token, ";")) {
            let mut segments =
                path.iter().filter(|t| !["crate", "self", ":"].iter().any(|w| is_token(t, w)));
            let first =
                segments.find(|token| group_contents(token).is_none()).map(TokenTree::to_string);
            let (origin, Some(last)) = (origin.or(first.as_deref()), path.last()) else { continue };
            match group_contents(last) {
                Some(branches) => self.record_re_exports(&branches, origin),
                None => {
                    _ = self.origins.insert(last.to_string(), origin.unwrap_or_default().into())
                }
            }
        }
        self.origins.remove("*");
    }

    fn visit_tokens(&mut self, location: &ModuleLocation, tokens: &[TokenTree]) -> Result {
        split_items(tokens).try_for_each(|item| self.visit_item(location, item))
    }

    fn visit_item(&mut self, location: &ModuleLocation, item: Item) -> Result {
        match item.rest {
            [_, name, end] if item.starts_with("mod") => {
                let mut inner = location.clone();
                inner.path.push(name.to_string());
                if let Some(body) = group_contents(end) {
                    return self.visit_tokens(&inner, &body);
                }
                let stem: PathBuf = inner.path.iter().collect();
                let single = stem.with_extension("rs");
                inner.file =
                    if (self.read)(&single).is_some() { single } else { stem.join("mod.rs") };
                return self.visit_tokens(&inner, &self.read_tokens(&inner.file)?);
            }
            [_, _, name, ..] if item.has_attribute("macro_export") => {
                self.origins.insert(name.to_string(), location.path[0].clone());
            }
            _ => {}
        }
        for (index, token) in item.rest.iter().enumerate() {
            let starts_a_path = index < 3 || !is_token(&item.rest[index - 3], "super");
            if is_token(token, "crate") || (is_token(token, "super") && starts_a_path) {
                self.visit_path(location, &item.rest[index..], location.path.len());
            } else if let Some(tokens) = group_contents(token) {
                self.visit_tokens(location, &tokens)?;
            }
        }
        Ok(())
    }

    /// Follows a path that starts `depth` modules below the root, and records the root item that it names.
    fn visit_path(&mut self, location: &ModuleLocation, path: &[TokenTree], depth: usize) {
        match path {
            [first, colon, _, rest @ ..] if is_token(colon, ":") && is_token(first, "crate") => {
                self.visit_path(location, rest, 0);
            }
            [first, colon, _, rest @ ..] if is_token(colon, ":") && is_token(first, "super") => {
                self.visit_path(location, rest, depth.saturating_sub(1));
            }
            [first, ..] => match group_contents(first) {
                Some(branches) => (branches.split(|token| is_token(token, ",")))
                    .for_each(|branch| self.visit_path(location, branch, depth)),
                None if depth == 0 => self.uses.push((location.clone(), first.to_string())),
                None => {}
            },
            [] => {}
        }
    }
}

/// An item, or any other token sequence that ends like one.
#[derive(Clone, Copy)]
struct Item<'t> {
    /// Its attributes, doc comments and visibility.
    head: &'t [TokenTree],
    rest: &'t [TokenTree],
}

impl Item<'_> {
    fn has_attribute(&self, attribute: &str) -> bool {
        let text = |token: &TokenTree| token.to_string().replace(' ', "");
        self.head.iter().any(|token| text(token) == format!("[{attribute}]"))
    }

    fn starts_with(&self, word: &str) -> bool {
        self.rest.first().is_some_and(|first| is_token(first, word))
    }
}

/// Splits `tokens` into items, except those that only tests compile.
fn split_items(tokens: &[TokenTree]) -> impl Iterator<Item = Item<'_>> {
    let is_group = |token: &TokenTree, delimiter| matches!(token, TokenTree::Group(group) if group.delimiter() == delimiter);
    let continues_item = move |before: &[TokenTree], token: &TokenTree| match before {
        // The braces of `use a::{b, c}` do not end an item.
        [.., colon, last] if is_token(colon, ":") || is_token(colon, "use") => !is_token(last, ";"),
        [.., last] => {
            !is_token(last, ";") && (!is_group(last, Delimiter::Brace) || is_token(token, ";"))
        }
        [] => true,
    };
    let mut remaining = tokens;
    let all = std::iter::from_fn(move || {
        let end = (0..remaining.len())
            .find(|&index| !continues_item(&remaining[..index], &remaining[index]))
            .unwrap_or(remaining.len());
        let item_tokens =
            remaining.split_off(..end).filter(|item_tokens| !item_tokens.is_empty())?;
        let in_head = |index: usize| match &item_tokens[..=index] {
            [.., last] if is_token(last, "#") || is_token(last, "pub") => true,
            [.., before, _] if is_token(before, "#") || is_token(before, "!") => true,
            [.., before, last] => is_token(before, "pub") && is_group(last, Delimiter::Parenthesis),
            _ => false,
        };
        let (head, rest) =
            item_tokens.split_at((0..end).find(|&index| !in_head(index)).unwrap_or(end));
        Some(Item { head, rest })
    });
    // An attribute on a field or a variant does not apply to those after it.
    let is_whole = |item: &Item| item.rest.last().is_some_and(|last| !is_token(last, ","));
    all.filter(move |item| !(item.has_attribute("cfg(test)") && is_whole(item)))
}

fn is_token(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn group_contents(token: &TokenTree) -> Option<Vec<TokenTree>> {
    match token {
        TokenTree::Group(group) => Some(group.stream().into_iter().collect()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = "//! A crate.
        mod error; pub mod ir; mod program;
        pub use error::Error;
        pub use program::{Program, inner::{Plan as Schedule}};
        pub use {tensor_core, tensor_ops::Axes};
        pub mod prelude { pub use crate::Program; }";

    /// Returns the violations of a crate with `root` added to its root, and `node` as `ir::node`.
    fn find_violations_for(root: &str, node: &str) -> Vec<String> {
        let read = |file: &Path| match file.to_str()? {
            "lib.rs" => Some(format!("{ROOT} {root}")),
            "ir/mod.rs" => Some("pub(crate) mod node; #[cfg(test)] mod tests;".into()),
            "ir/node.rs" => Some(node.into()),
            "program.rs" => {
                Some("use crate::ir; #[macro_export] macro_rules! run { () => {} }".into())
            }
            "error.rs" | "extra.rs" => Some(String::new()),
            _ => None,
        };
        find_violations(&read).unwrap()
    }

    #[test]
    fn lower_modules_comments_and_tests_are_allowed() {
        for code in [
            "use crate::{Axes, Error, error::bail, ir, tensor_core};",
            "use super::*; use super::super::error; pub(crate) fn f() {} pub(super) struct S;",
            "/// See [`crate::Program`].\n fn f() -> &'static str { \"crate::program\" }",
            "#[cfg(test)] mod tests { use crate::Program; }",
            "impl S { fn f() {} #[cfg(test)] pub fn g(a: A, b: B) -> crate::Program {} }",
            "mod inner { use super::super::program; }",
        ] {
            assert_eq!(find_violations_for("", code), [""; 0], "{code}");
        }
    }

    #[test]
    fn every_path_to_a_higher_module_is_reported() {
        for (code, name) in [
            ("use crate::program::Runner;", "program"),
            ("use crate::{error::{bail, ensure}, Program};", "Program"),
            ("fn f(_: crate::Schedule) {}", "Schedule"),
            ("use super::super::program;", "program"),
            ("use super::{Node, super::{Program}};", "Program"),
            ("mod inner { use super::super::super::Program; }", "Program"),
            ("fn f() { assert!(crate::program::ready()); }", "program"),
            ("macro_rules! m { () => { $crate::run!() }; }", "run"),
            ("#[cfg(test)] use crate::{Error}; use crate::Program;", "Program"),
            ("struct S { #[cfg(test)] a: u8, b: crate::Program, }", "Program"),
        ] {
            let expected = format!("ir/node.rs uses crate::{name}, of the higher module program");
            assert_eq!(find_violations_for("", code), [expected], "{code}");
        }
    }

    #[test]
    fn globs_prelude_and_root_code_are_violations() {
        for (root, node, expected) in [
            ("", "use crate::prelude::*;", "of the higher module prelude"),
            ("", "use crate::*;", "crate::*, whose module is unknown"),
            ("pub use program::*;", "use crate::Runner;", "crate::Runner, whose module is unknown"),
            ("mod extra;", "", "the module extra is missing from"),
            ("pub fn helper() {}", "", "not `fn helper`"),
            ("mod train { struct Adam; }", "", "holds the code of the module train"),
        ] {
            let violations = find_violations_for(root, node);
            assert!(violations.len() == 1 && violations[0].contains(expected), "{violations:?}");
        }
    }
}
