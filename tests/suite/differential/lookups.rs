//! Expressions that reach into lists and maps, such as `c0[-1]['f1']` and `array_has(c1, 'a')`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::DataType::*;
use fastrand::Rng;

use super::data::pick;
use super::sql::{Operand, literal};

/// Positions that most lists have. They count from 1 at the front, and from -1 at the back.
const NEAR: &[i64] = &[1, 1, 1, 2, -1, -1];
/// Positions that few lists have, or none.
const FAR: &[i64] = &[0, 3, -2, -3, 9, -9, 140, 1_000_000];

/// Tests of the list `#`. `@` and `$` are constants like its elements.
const LIST_TESTS: &[&str] = &[
    "array_has(#, @)",
    "array_has(#, @)",
    "array_contains(#, @)",
    "NOT array_has(#, @)",
    "NOT array_has(#, @)",
    "array_has(#, @) OR array_has(#, $)",
    "array_has(#, @) AND NOT array_has(#, $)",
    "NOT (array_has(#, @) OR id % 3 = 0)",
    "array_has(#, @) IS NULL",
    "array_has(#, NULL) IS NOT TRUE",
    "array_has_any(#, [@, $])",
    "cardinality(#) > 1",
];

/// What a query can name in a table.
#[derive(Default)]
pub struct Lookups {
    /// The columns, and some of the parts of each, at every depth.
    pub operands: Vec<Operand>,
    /// The lists of plain values among them, each with its elements.
    pub lists: Vec<Operand>,
}

impl Lookups {
    pub fn new(rng: &mut Rng, batch: &RecordBatch) -> Self {
        let mut lookups = Self::default();
        for (field, values) in batch.schema().fields().iter().zip(batch.columns()) {
            lookups.add(rng, field.name(), values);
        }
        lookups
    }

    /// `values` has whatever `name` can evaluate to, but not row by row.
    fn add(&mut self, rng: &mut Rng, name: &str, values: &ArrayRef) {
        self.operands.push(Operand::new(name.to_owned(), values));
        match values.data_type() {
            Struct(fields) => {
                for (field, child) in fields.iter().zip(values.as_struct().columns()) {
                    self.add(rng, &format!("{name}['{}']", field.name()), child);
                }
            }
            List(_) => self.add_elements(rng, name, values.as_list::<i32>().values()),
            LargeList(_) => self.add_elements(rng, name, values.as_list::<i64>().values()),
            FixedSizeList(..) => self.add_elements(rng, name, values.as_fixed_size_list().values()),
            Map(..) => {
                let map = values.as_map();
                for _ in 0..rng.usize(1..3) {
                    let key = map_key(rng, map.keys());
                    self.add(rng, &format!("{name}[{key}]"), map.values());
                }
            }
            _ => {}
        }
    }

    fn add_elements(&mut self, rng: &mut Rng, name: &str, elements: &ArrayRef) {
        let mut positions = vec![pick(rng, NEAR)];
        if rng.u8(..3) == 0 {
            positions.push(pick(rng, FAR));
        }
        for position in positions {
            self.add(rng, &format!("{name}[{position}]"), elements);
        }
        let list = Operand::new(name.to_owned(), elements);
        if list.is_flat() {
            let test = format!("array_has({name}, {})", literal(rng, &list.values));
            let outcomes: ArrayRef = Arc::new(BooleanArray::from(vec![false, true]));
            self.operands.push(Operand::new(test, &outcomes));
            self.lists.push(list);
        }
    }
}

/// Mostly one of the `keys`, and otherwise one that is likely to be absent.
fn map_key(rng: &mut Rng, keys: &ArrayRef) -> String {
    let is_absent = keys.is_empty() || rng.u8(..8) == 0;
    match keys.data_type() {
        Utf8 if is_absent => "'absent'".to_owned(),
        Utf8 => literal(rng, keys),
        // DataFusion does not convert an integer to the type of the keys.
        integer if is_absent => format!("arrow_cast(123456, '{integer}')"),
        integer => format!("arrow_cast({}, '{integer}')", literal(rng, keys)),
    }
}

/// A predicate on one of [`Lookups::lists`].
pub fn list_test(rng: &mut Rng, list: &Operand) -> String {
    let (a, b) = (literal(rng, &list.values), literal(rng, &list.values));
    pick(rng, LIST_TESTS).replace('#', &list.name).replace('@', &a).replace('$', &b)
}
