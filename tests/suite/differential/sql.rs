//! Random queries whose constants come from the data, so that they fall on bounds.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Float64Type, Int64Type};
use arrow::util::display::array_value_to_string;
use fastrand::Rng;
use parquet::arrow::ArrowSchemaConverter;
use parquet::file::metadata::SortingColumn;

use super::data::pick;
use super::lookups::{self, Lookups};
use super::verdict::Expect;

pub struct Query {
    pub sql: String,
    /// The same without its `LIMIT`, and with guards that DataFusion is bound to respect.
    pub oracle: String,
    pub expect: Expect,
}

/// A column or a part of one, and the values to draw its constants from.
#[derive(Clone)]
pub struct Operand {
    pub name: String,
    pub values: ArrayRef,
}

impl Operand {
    pub fn new(name: String, values: &ArrayRef) -> Self {
        let values = match values.data_type() {
            Dictionary(_, plain) => cast(values, plain).unwrap(),
            _ => values.clone(),
        };
        Self { name, values }
    }

    /// Whether it can be compared and sorted.
    pub fn is_flat(&self) -> bool {
        !self.values.data_type().is_nested() && !self.values.data_type().is_null()
    }
}

pub struct Generator {
    all: Vec<Operand>,
    /// Those that can be compared and sorted.
    flat: Vec<Operand>,
    /// Lists to search, each with its elements.
    lists: Vec<Operand>,
}

const COMPARISONS: &[&str] =
    &["=", "=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"];

/// Filters on integers whose casts and negations do not keep the order of values, or make nulls.
const DISORDERING: &[&str] = &[
    "CAST(# AS BOOLEAN) IS FALSE",
    "CAST(# AS BOOLEAN) IS NOT DISTINCT FROM false",
    "TRY_CAST(# AS TINYINT) IS NOT DISTINCT FROM NULL",
    "TRY_CAST(# AS SMALLINT UNSIGNED) IS DISTINCT FROM 5",
    "-# < -100",
    "CAST(# AS VARCHAR) < '2'",
];

/// For each declared key, a sort in its direction by the column that has its leaf's name. That is
/// the key itself, or only its namesake. Only the first key's is known to be in order.
pub fn sorts_like(batch: &RecordBatch, keys: &[SortingColumn]) -> Vec<Query> {
    let leaves = ArrowSchemaConverter::new().convert(&batch.schema()).unwrap();
    let sort = |key: &SortingColumn| {
        let name = leaves.column(key.column_idx as usize).name().to_owned();
        let direction = if key.descending { "DESC" } else { "ASC" };
        let nulls = if key.nulls_first { "FIRST" } else { "LAST" };
        let sql = format!("SELECT {name} FROM t ORDER BY {name} {direction} NULLS {nulls}");
        let query = Query { oracle: sql.clone(), sql, expect: Expect::First(usize::MAX) };
        batch.column_by_name(&name).map(|_| query)
    };
    keys.iter().filter_map(sort).collect()
}

impl Generator {
    /// Its queries name columns and the fields of structs.
    pub fn new(batch: &RecordBatch) -> Self {
        fn add(all: &mut Vec<Operand>, name: String, values: &ArrayRef) {
            if let Struct(fields) = values.data_type() {
                for (field, child) in fields.iter().zip(values.as_struct().columns()) {
                    add(all, format!("{name}['{}']", field.name()), child);
                }
            }
            all.push(Operand::new(name, values));
        }
        let mut all = Vec::new();
        for (field, values) in batch.schema().fields().iter().zip(batch.columns()) {
            add(&mut all, field.name().clone(), values);
        }
        Self::of(all, Vec::new())
    }

    /// Its queries reach into lists and maps too.
    pub fn with_lookups(rng: &mut Rng, batch: &RecordBatch) -> Self {
        let Lookups { operands, lists } = Lookups::new(rng, batch);
        Self::of(operands, lists)
    }

    fn of(all: Vec<Operand>, lists: Vec<Operand>) -> Self {
        let flat = all.iter().filter(|operand| operand.is_flat()).cloned().collect();
        Self { all, flat, lists }
    }

    pub fn query(&self, rng: &mut Rng) -> Query {
        let depth = pick(rng, &[0, 0, 1, 1, 2, 3]);
        let filter = if rng.u8(..9) == 0 { "true".into() } else { self.predicate(rng, depth) };
        let columns = match rng.u8(..4) {
            0 => "*".to_owned(),
            _ => Vec::from_iter(
                (0..rng.usize(1..4)).map(|n| format!("{} AS p{n}", pick(rng, &self.all).name)),
            )
            .join(", "),
        };
        let select = format!("SELECT {columns} FROM t WHERE {filter}");
        let (key, limit) = (pick(rng, &self.flat).name, pick(rng, &[1, 3, 10, 100, 700]));
        let plain = |sql: String, expect| Query { oracle: sql.clone(), sql, expect };
        let limited =
            |oracle, expect| Query { sql: format!("{oracle} LIMIT {limit}"), oracle, expect };
        match rng.u8(..24) {
            0 => limited(select, Expect::Any(limit)),
            1 | 2 => {
                let order = pick(rng, &["ASC", "DESC", "ASC NULLS FIRST", "DESC NULLS LAST"]);
                limited(format!("{select} ORDER BY {key} {order}, id"), Expect::First(limit))
            }
            3 | 4 => {
                let filter = if rng.bool() { "true" } else { &filter };
                let all = ["count(*)", "count(#)", "min(#)", "max(#)", "min(#), max(#), count(#)"];
                let aggregates = pick(rng, &all).replace('#', &key);
                plain(format!("SELECT {aggregates} FROM t WHERE {filter}"), Expect::SameNumbers)
            }
            5 => {
                let (from, step) = (rng.usize(..=self.all[0].values.len()), rng.usize(1..4));
                let small = format!(
                    "(SELECT {key} AS k FROM t WHERE id IN ({from}, {}, {}))",
                    from + step,
                    from / 2
                );
                let join = pick(rng, &["JOIN", "JOIN", "RIGHT SEMI JOIN", "LEFT JOIN"]);
                let equals = pick(rng, &["=", "=", "IS NOT DISTINCT FROM"]);
                let large = format!("(SELECT id, {key} AS j FROM t WHERE {filter})");
                plain(
                    format!("SELECT id FROM {small} {join} {large} ON k {equals} j"),
                    Expect::Same,
                )
            }
            6 => {
                let integers = self.flat.iter().filter(|own| own.values.data_type().is_integer());
                let divisor = &pick(rng, &Vec::from_iter(integers)).name;
                let (guard, risky) = (format!("{divisor} <> 0"), format!("100 / {divisor} < 3"));
                // Where DataFusion can simplify a filter, it may itself move the guard.
                let select = format!("SELECT {columns} FROM t WHERE id % {} <> 1", rng.u8(1..9));
                Query {
                    sql: format!("{select} AND {guard} AND {risky}"),
                    oracle: format!("{select} AND CASE WHEN {guard} THEN {risky} END"),
                    expect: Expect::Same,
                }
            }
            // Only the key is returned, so ties need no second key to hide a declared order behind.
            7 | 8 => {
                let order = pick(rng, &["ASC", "ASC", "ASC", "DESC NULLS LAST", "ASC NULLS FIRST"]);
                plain(
                    format!("SELECT {key} FROM t ORDER BY {key} {order}"),
                    Expect::First(usize::MAX),
                )
            }
            // Half the rows join. A quarter would if the scan drew each key a second time.
            9 | 10 => {
                let drawn = "(SELECT id, CAST(floor(random() * 2) AS BIGINT) AS coin FROM t)";
                let share = "count(*) BETWEEN 0.4 * (SELECT count(*) FROM t) - 30 AND 9000";
                let sql =
                    format!("SELECT {share} FROM (VALUES (1)) JOIN {drawn} ON column1 = coin");
                plain(sql, Expect::Same)
            }
            11 | 12 => {
                let integers = self.flat.iter().filter(|own| own.values.data_type().is_integer());
                let any = pick(rng, &Vec::from_iter(integers)).name.as_str();
                let name = if rng.bool() && self.flat.iter().any(|own| own.name == "near") {
                    "near"
                } else {
                    any
                };
                let filter = pick(rng, DISORDERING).replace('#', name);
                plain(format!("SELECT id FROM t WHERE {filter}"), Expect::Same)
            }
            // The reports have the common types of key. These have all the others.
            13 | 14 => {
                let other = pick(rng, &self.flat).name;
                let all = ["sum(id)", "count(#)", "count(DISTINCT #)", "min(#), max(#)"];
                let aggregates = pick(rng, &all).replace('#', &other);
                let select = format!("SELECT {key} AS g, count(*), {aggregates} FROM t");
                plain(format!("{select} WHERE {filter} GROUP BY g"), Expect::SameNumbers)
            }
            _ => plain(select, Expect::Same),
        }
    }

    fn predicate(&self, rng: &mut Rng, depth: u8) -> String {
        if depth == 0 {
            return format!("({})", self.atom(rng));
        }
        let left = self.predicate(rng, depth - 1);
        let right_depth = rng.u8(..depth);
        match rng.u8(..10) {
            0 | 1 => format!("(NOT {left})"),
            2 => format!("({left} IS {})", pick(rng, &["NOT TRUE", "FALSE", "NULL", "NOT FALSE"])),
            3..=6 => format!("({left} AND {})", self.predicate(rng, right_depth)),
            _ => format!("({left} OR {})", self.predicate(rng, right_depth)),
        }
    }

    fn atom(&self, rng: &mut Rng) -> String {
        if !self.lists.is_empty() && rng.u8(..4) == 0 {
            let list = pick(rng, &self.lists);
            return lookups::list_test(rng, &list);
        }
        let Operand { name, values } = &pick(rng, &self.flat);
        let (op, not) = (pick(rng, COMPARISONS), pick(rng, &["", "", "NOT "]));
        let [a, b] = [(); 2].map(|()| literal(rng, values));
        match rng.u8(..16) {
            0 => format!("{} IS {not}NULL", pick(rng, &self.all).name),
            1 => format!("{name} {not}BETWEEN {a} AND {b}"),
            2 | 3 => {
                let count = pick(rng, &[1, 2, 2, 5, 5, 5, 25, 25, 120]);
                let mut list = Vec::from_iter((0..count).map(|_| literal(rng, values)));
                list.extend((rng.u8(..4) == 0).then(|| "NULL".to_owned()));
                format!("{name} {not}IN ({})", list.join(", "))
            }
            4 | 5 => {
                let family =
                    |own: &DataType| (own.is_integer(), own.is_floating(), own.is_string());
                let is_like = |other: &&Operand| {
                    let (own, other) = (values.data_type(), other.values.data_type());
                    own == other || family(own) == family(other) && family(own) != family(&Null)
                };
                let others = Vec::from_iter(self.flat.iter().filter(is_like));
                format!("{name} {op} {}", pick(rng, &others).name)
            }
            6 => format!("{a} {op} {name}"),
            7 => format!("coalesce({name}, {a}) {op} {b}"),
            8..=11 => function(rng, values, op, not).replace('#', name).replace('@', &a),
            _ => format!("{name} {op} {a}"),
        }
    }
}

/// A predicate that suits the type, with `#` for the operand and `@` for one of its values.
fn function(rng: &mut Rng, values: &ArrayRef, op: &str, not: &str) -> String {
    let data_type = values.data_type();
    let options: &[&str] = match data_type {
        _ if data_type.is_string() && rng.u8(..3) > 0 => {
            return format!(
                "# {not}{} '{}'",
                pick(rng, &["LIKE", "LIKE", "ILIKE"]),
                like(rng, values)
            );
        }
        _ if data_type.is_string() => &[
            "length(#) ~ 3",
            "upper(#) ~ upper(@)",
            "starts_with(#, 'a')",
            "substr(#, 2) ~ 'a'",
            "TRY_CAST(# AS INT) ~ 8",
            "CAST(# AS BYTEA) ~ X'61'",
        ],
        _ if data_type.is_integer() => &[
            "# % 3 ~ 1",
            "# ~ 1.5",
            "# ~ 3000000000",
            "TRY_CAST(# AS TINYINT) ~ 2",
            "TRY_CAST(# AS TINYINT) IS NULL",
            "TRY_CAST(# AS INT UNSIGNED) ~ 2",
            "CAST(# AS DOUBLE) ~ @",
            "CAST(# AS VARCHAR) ~ '2'",
            "CAST(# AS BOOLEAN) ~ false",
            "CAST(# AS BOOLEAN) ~ true",
            "-# ~ 1",
            "CASE WHEN # <> 0 THEN 100 / # ~ 1 END",
        ],
        _ if data_type.is_floating() => &[
            "isnan(#)",
            "# ~ 0.0",
            "# ~ -0.0",
            "# ~ 2",
            "-# ~ @",
            "abs(#) ~ @",
            "# * 2 ~ @",
            "TRY_CAST(# AS INT) ~ 3",
            "TRY_CAST(# AS INT) IS NULL",
            "CAST(# AS REAL) ~ @",
            "CAST(# AS VARCHAR) ~ '-0.0'",
        ],
        _ if data_type.is_decimal() => {
            &["CAST(# AS DOUBLE) ~ 0.5", "TRY_CAST(# AS DECIMAL(9, 1)) ~ 0", "# ~ 0", "-# ~ @"]
        }
        Timestamp(..) => &[
            "CAST(# AS DATE) ~ DATE '1970-01-01'",
            "CAST(# AS TIME) ~ TIME '12:00:00'",
            "date_part('second', #) ~ 30",
            "# ~ TIMESTAMP '1970-01-01 00:00:00.0005'",
        ],
        Date32 | Date64 => &["date_part('year', #) ~ 1970", "# ~ TIMESTAMP '1970-01-02 12:00:00'"],
        Boolean => &["#", "NOT #", "# IS NOT TRUE", "CAST(# AS INT) ~ 1"],
        _ => &["nullif(#, @) IS NULL"],
    };
    pick(rng, options).replace('~', op)
}

/// A pattern made of one of the strings.
fn like(rng: &mut Rng, values: &ArrayRef) -> String {
    let text = sample(rng, values).map(|row| array_value_to_string(values, row).unwrap());
    let mut parts = Vec::from_iter(text.unwrap_or_default().chars().take(60).map(String::from));
    for _ in 0..rng.u8(..4) {
        let start = rng.usize(..=parts.len());
        let (end, wildcard) = match rng.u8(..6) {
            0 => (parts.len().min(start + 1), "_"),
            1 | 2 => (parts.len(), "%"),
            _ => (rng.usize(start..=parts.len()), "%"),
        };
        parts.splice(start..end, [wildcard.to_owned()]);
    }
    parts.concat()
}

/// A row that is not null, if one is easily found.
fn sample(rng: &mut Rng, values: &ArrayRef) -> Option<usize> {
    let last = values.len().checked_sub(1)?;
    let rows = (0..20).map(|_| match rng.u8(..10) {
        0 => 0,
        1 => last,
        _ => rng.usize(..=last),
    });
    rows.into_iter().find(|&row| values.is_valid(row))
}

/// One of the values, or one next to it.
pub fn literal(rng: &mut Rng, values: &ArrayRef) -> String {
    let data_type = values.data_type();
    let typed = |inner: &str| format!("arrow_cast({inner}, '{data_type}')");
    let Some(row) = sample(rng, values) else {
        return typed("NULL");
    };
    let (value, nearby) = (values.slice(row, 1), rng.u8(..5) == 0);
    let text = || array_value_to_string(&value, 0).unwrap();
    match data_type {
        Boolean => text(),
        _ if data_type.is_string() => format!("'{}{}'", text(), if nearby { "a" } else { "" }),
        Binary | LargeBinary | BinaryView => format!("X'{}'", text()),
        FixedSizeBinary(_) => typed(&format!("X'{}'", text())),
        _ if data_type.is_integer() && nearby => {
            format!("({})", text().parse::<i128>().unwrap() / 2 * 2 + 1)
        }
        _ if data_type.is_floating() => {
            let number = cast(&value, &Float64).unwrap().as_primitive::<Float64Type>().value(0);
            let sign = if number.is_sign_negative() != nearby { "-" } else { "" };
            typed(&format!("{sign}CAST('{:e}' AS DOUBLE)", number.abs()))
        }
        Interval(_) => typed(&format!(
            "'{} {}'",
            rng.i8(-3..3),
            match data_type {
                Interval(arrow::datatypes::IntervalUnit::YearMonth) => "months",
                _ => "days",
            }
        )),
        _ if data_type.is_temporal() => {
            let stored = if data_type.primitive_width() == Some(4) { Int32 } else { Int64 };
            let number = cast(&cast(&value, &stored).unwrap(), &Int64).unwrap();
            let number = number.as_primitive::<Int64Type>().value(0);
            typed(&format!("arrow_cast('{number}', '{stored}')"))
        }
        _ => typed(&format!("'{}'", text())),
    }
}
