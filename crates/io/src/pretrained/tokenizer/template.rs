//! Renders chat templates in the Jinja dialect of transformers.
//!
//! A template is untrusted. The environment has no loader, so it cannot read files, and its fuel
//! bounds both time and memory.

use std::sync::LazyLock;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;

/// An instruction consumes one unit of fuel, as does allocating 64 bytes.
const BASE_FUEL: u64 = 1 << 20;
/// Templates copy each message several times, and some do so for each pair of messages.
const FUEL_PER_INPUT_BYTE: u64 = 2;
/// Low enough for the stack of a spawned thread in a debug build.
const MAX_RECURSION_DEPTH: usize = 100;

/// The tags with which transformers marks an assistant's tokens. They do not affect the text.
static GENERATION_TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid")
});

/// Renders `source`. `input_bytes` is the size of `context`, which adds to the fuel.
pub(super) fn render_template(
    source: &str,
    context: Value,
    input_bytes: usize,
) -> crate::Result<String> {
    let source = GENERATION_TAG
        .replace_all(source, "${1}with${2}")
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    let render = || {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax);
        environment.set_debug(false);
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_INPUT_BYTE * input_bytes as u64));
        environment.set_recursion_limit(MAX_RECURSION_DEPTH);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", format_json);
        environment.add_function("strftime_now", format_current_time);
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(create_error(message))
        });
        environment.render_named_str("chat_template", &source, context)
    };
    render().map_err(|error| match error.kind() {
        ErrorKind::OutOfFuel => crate::Error::unsupported(
            "the chat template exceeded its limit on instructions and memory",
        ),
        _ => crate::Error::invalid(format!("the chat template failed: {error}")),
    })
}

fn create_error(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Formats as Python's `json.dumps` does. MiniJinja's own filter would escape `<`, `>`, `&` and `'`.
fn format_json(state: &State, value: Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let separators = match separators.as_deref() {
        Some([item, key]) => [item.as_str(), key],
        _ => [if indent.is_some() { "," } else { ", " }, ": "],
    };
    let sorts_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(create_error("`tojson` does not support `ensure_ascii=true`".into()));
    }
    options.assert_all_used()?;
    let mut writer = JsonWriter { state, indent, separators, sorts_keys, text: String::new() };
    writer.write_value(&value, 0)?;
    Ok(writer.text)
}

struct JsonWriter<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    indent: Option<usize>,
    /// Between items, and after a key.
    separators: [&'a str; 2],
    sorts_keys: bool,
    text: String,
}

impl JsonWriter<'_, '_, '_> {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_RECURSION_DEPTH {
            return Err(create_error(format!("`tojson` exceeded {MAX_RECURSION_DEPTH} levels")));
        }
        let is_map = match value.kind() {
            ValueKind::Map => true,
            ValueKind::Seq | ValueKind::Iterable => false,
            _ => {
                let text = serde_json::to_string(value);
                return self.write_text(&text.map_err(|error| create_error(error.to_string()))?);
            }
        };
        let items = value.try_iter()?.map(|item| self.state.consume_fuel(1).map(|()| item));
        let mut items = items.collect::<Result<Vec<_>, _>>()?;
        if is_map && self.sorts_keys {
            items.sort();
        }
        self.write_text(if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            self.write_text(if index > 0 { self.separators[0] } else { "" })?;
            self.write_line_break(depth + 1)?;
            if is_map {
                self.write_value(&Value::from(item.to_string()), depth + 1)?;
                self.write_text(self.separators[1])?;
                self.write_value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.write_value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.write_line_break(depth)?;
        }
        self.write_text(if is_map { "}" } else { "]" })
    }

    fn write_line_break(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent else { return Ok(()) };
        self.write_text("\n")?;
        (0..indent.saturating_mul(depth)).try_for_each(|_| self.write_text(" "))
    }

    fn write_text(&mut self, text: &str) -> Result<(), Error> {
        let old_len = self.text.len();
        self.state.consume_fuel(((old_len + text.len()) / 16 - old_len / 16) as u64)?;
        self.text.push_str(text);
        Ok(())
    }
}

/// Formats the current UTC time with the `strftime` directives that templates use.
fn format_current_time(format: &str) -> Result<String, Error> {
    const MONTHS: &str =
        "January February March April May June July August September October November December";
    const WEEKDAYS: &str = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday";
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as usize;
    let [year, month, day] = convert_days_to_date(seconds / 86_400);
    let month_name = MONTHS.split(' ').nth(month - 1).unwrap_or_default();
    let weekday = WEEKDAYS.split(' ').nth(seconds / 86_400 % 7).unwrap_or_default();
    let (mut text, mut characters) = (String::new(), format.chars());
    while let Some(character) = characters.next() {
        if character != '%' {
            text.push(character);
            continue;
        }
        text += &match characters.next().unwrap_or('%') {
            'Y' => year.to_string(),
            'm' => format!("{month:02}"),
            'd' => format!("{day:02}"),
            'B' => month_name.into(),
            'b' => month_name[..3].into(),
            'A' => weekday.into(),
            'a' => weekday[..3].into(),
            'H' => format!("{:02}", seconds / 3600 % 24),
            'M' => format!("{:02}", seconds / 60 % 60),
            'S' => format!("{:02}", seconds % 60),
            '%' => "%".into(),
            other => return Err(create_error(format!("`strftime_now` does not support %{other}"))),
        };
    }
    Ok(text)
}

/// Returns the year, month and day that is `days` after 1970-01-01.
fn convert_days_to_date(mut days: usize) -> [usize; 3] {
    let (mut year, mut month) = (1970_usize, 1);
    loop {
        let is_leap_year = year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 });
        let month_length = match month {
            2 => 28 + usize::from(is_leap_year),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < month_length {
            return [year, month, days + 1];
        }
        (days, year, month) = (days - month_length, year + month / 12, month % 12 + 1);
    }
}
