//! Formats and parses dimensions, such as `2*n + div(m, 3) - 1`.

use std::fmt;
use std::str::FromStr;

use super::Dim;
use crate::{Error, Result};

const MAX_NESTING_DEPTH: usize = 64;

fn is_identifier_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Quotes `name`, doubling any quotes in it, unless it is an identifier.
pub(super) fn quote_name(name: &str) -> String {
    if name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_identifier_char) {
        name.into()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = |value: i64| if value < 0 { " - " } else { " + " };
        for (i, term) in self.terms().iter().enumerate() {
            match i {
                0 if term.coefficient < 0 => write!(f, "-")?,
                0 => {}
                _ => write!(f, "{}", sign(term.coefficient))?,
            }
            if term.coefficient.unsigned_abs() != 1 {
                write!(f, "{}*", term.coefficient.unsigned_abs())?;
            }
            let factors: Vec<&str> = term.factors.iter().map(|atom| &*atom.text).collect();
            write!(f, "{}", factors.join("*"))?;
        }
        match (self.terms, self.constant) {
            (None, constant) => write!(f, "{constant}"),
            (_, 0) => Ok(()),
            (_, constant) => write!(f, "{}{}", sign(constant), constant.unsigned_abs()),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Parses the output of `Display`.
impl FromStr for Dim {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser(text);
        let dim =
            parser.parse_sum(0).filter(|dim| parser.0.trim().is_empty() && !dim.is_undefined());
        dim.ok_or_else(|| {
            Error::Invalid(format!(
                "cannot parse `{text:.80}` as a dimension; expected text such as `64`, `batch` or \
                 `2*n + 1`"
            ))
        })
    }
}

/// A recursive-descent parser that holds the remaining input.
struct Parser<'a>(&'a str);

impl Parser<'_> {
    fn consume_token(&mut self, token: char) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn parse_sum(&mut self, depth: usize) -> Option<Dim> {
        let mut sum = Dim::from(0);
        loop {
            let mut term = Dim::from(if self.consume_token('-') { -1 } else { 1 })
                * self.parse_factor(depth)?;
            while self.consume_token('*') {
                term = term * self.parse_factor(depth)?;
            }
            sum = sum + term;
            if !self.consume_token('+') && !self.0.trim_start().starts_with('-') {
                return Some(sum);
            }
        }
    }

    fn parse_factor(&mut self, depth: usize) -> Option<Dim> {
        if self.consume_token('"') {
            let mut parts = Vec::new();
            loop {
                let (part, rest) = self.0.split_once('"')?;
                parts.push(part);
                self.0 = rest.strip_prefix('"').unwrap_or(rest);
                if !rest.starts_with('"') {
                    return Some(parts.join("\"").as_str().into());
                }
            }
        }
        let text = self.0.trim_start();
        let word;
        (word, self.0) = text.split_at(text.find(|c| !is_identifier_char(c)).unwrap_or(text.len()));
        if word.chars().next()?.is_ascii_digit() {
            return word.parse::<i64>().ok().map(Dim::from);
        }
        if depth == MAX_NESTING_DEPTH || !self.consume_token('(') {
            return Some(word.into());
        }
        let a = self.parse_sum(depth + 1).filter(|_| self.consume_token(','))?;
        let b = self.parse_sum(depth + 1).filter(|_| self.consume_token(')'))?;
        match word {
            "div" => Some(a / b),
            "min" => Some(a.min(b)),
            "max" => Some(a.max(b)),
            _ => None,
        }
    }
}
