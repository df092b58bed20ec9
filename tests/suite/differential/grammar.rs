//! Random joins, aggregates and arithmetic, drawn from the rules in the `.grammar` files.
//!
//! A line `name:` starts a rule, and each line under it is an alternative. One that starts with
//! `3* ` is three times as likely, and a line that is indented further continues the one above.
//!
//! | in an alternative | becomes |
//! |---|---|
//! | `{name}` | One of that rule's alternatives. |
//! | `{Name}` | The same, but drawn once for the whole query. |
//! | `{name a}` | The same, with each `@column` in it as `a.column`. Any other `@` is dropped. |
//! | `{one:column}`, `{many:column}` | A value from that column of the data, or a long list of them. |

use std::collections::HashMap;
use std::iter::repeat_n;
use std::sync::LazyLock;

use arrow::array::RecordBatch;
use fastrand::Rng;

use super::data::pick;
use super::sql::{Query, literal};
use super::verdict::Expect;

/// The rules that are whole queries: each one's weight, and how its answers are compared.
const STARTS: &[(&str, usize, Expect)] = &[
    ("rows", 7, Expect::Same),
    ("summary", 10, Expect::SameNumbers),
    ("rounded", 1, Expect::Rounded),
    ("must_fail_alike", 2, Expect::MustFailAlike),
    ("may_fail", 1, Expect::MayFail),
];

const GRAMMAR: &str = concat!(include_str!("expressions.grammar"), include_str!("reports.grammar"));

/// Each rule's alternatives, each as many times as its weight.
static RULES: LazyLock<HashMap<String, Vec<String>>> = LazyLock::new(|| {
    let (mut rules, mut name) = (HashMap::<String, Vec<String>>::new(), "");
    let text = GRAMMAR.replace("\n    ", " ");
    for line in text.lines().filter(|line| !line.is_empty() && !line.trim().starts_with('#')) {
        let Some(alternative) = line.strip_prefix("  ") else {
            name = line.strip_suffix(':').expect("a line that is not indented names a rule");
            continue;
        };
        let (weight, alternative) = alternative
            .split_once("* ")
            .and_then(|(weight, rest)| Some((weight.parse::<usize>().ok()?, rest)))
            .unwrap_or((1, alternative));
        rules.entry(name.to_owned()).or_default().extend(repeat_n(alternative.to_owned(), weight));
    }
    rules
});

/// A query whose constants come from `data`.
pub fn query(rng: &mut Rng, data: &RecordBatch) -> Query {
    let starts = STARTS.iter().flat_map(|&(rule, weight, expect)| repeat_n((rule, expect), weight));
    let (rule, expect) = pick(rng, &Vec::from_iter(starts));
    let sql = Expansion { rng, data, drawn_once: HashMap::new() }.rule(rule).replace('@', "");
    Query { oracle: sql.clone(), sql, expect }
}

struct Expansion<'a> {
    rng: &'a mut Rng,
    data: &'a RecordBatch,
    drawn_once: HashMap<String, String>,
}

impl Expansion<'_> {
    fn rule(&mut self, name: &str) -> String {
        if let Some(text) = self.drawn_once.get(name) {
            return text.clone();
        }
        let alternatives = RULES.get(name).unwrap_or_else(|| panic!("no rule is named {name}"));
        let alternative = pick(self.rng, alternatives);
        let (mut text, mut rest) = (String::new(), alternative.as_str());
        while let Some((before, after)) = rest.split_once('{') {
            let (inside, after) = after.split_once('}').expect("a brace is closed");
            text.push_str(before);
            text.push_str(&self.placeholder(inside));
            rest = after;
        }
        text.push_str(rest);
        if name.starts_with(char::is_uppercase) {
            self.drawn_once.insert(name.to_owned(), text.clone());
        }
        text
    }

    fn placeholder(&mut self, inside: &str) -> String {
        if let Some(column) = inside.strip_prefix("one:") {
            self.value(column)
        } else if let Some(column) = inside.strip_prefix("many:") {
            let count = pick(self.rng, &[4, 25, 25, 160]);
            let mut list = Vec::from_iter((0..count).map(|_| self.value(column)));
            list.extend((self.rng.u8(..6) == 0).then(|| "NULL".to_owned()));
            list.join(", ")
        } else if let Some((name, table)) = inside.split_once(' ') {
            self.rule(name).replace('@', &format!("{table}."))
        } else {
            self.rule(inside)
        }
    }

    fn value(&mut self, column: &str) -> String {
        literal(self.rng, self.data.column_by_name(column).expect("the column exists"))
    }
}
