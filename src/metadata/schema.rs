//! The Arrow types that files are read as, alone and together.

use std::cell::{LazyCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::config::ParquetOptions;
use datafusion::datasource::physical_plan::parquet::{
    Int96Coercer, apply_file_schema_type_coercions, transform_binary_to_string,
    transform_schema_to_view,
};
use parquet::basic::Type;

use super::FileMetadata;
use crate::Result;
use crate::variant;

/// How INT96 timestamps are read.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Int96 {
    /// The unit; by default microseconds from Spark and nanoseconds from other writers.
    pub unit: Option<TimeUnit>,
    pub timezone: Option<Arc<str>>,
}

impl Int96 {
    pub fn of(options: &ParquetOptions) -> Self {
        Self {
            unit: options.coerce_int96.map(Into::into),
            timezone: options.coerce_int96_tz.as_ref().map(|zone| zone.as_str().into()),
        }
    }
}

/// An answer of [`file_schema`], and what it was asked.
#[derive(Debug)]
pub(super) struct Decoded {
    table: Option<Fields>,
    int96: Int96,
    schema: SchemaRef,
}

/// The types to decode a file's columns as: its own, or the `table`'s where that saves a cast.
pub(crate) fn file_schema(
    metadata: &FileMetadata,
    table: Option<&Schema>,
    int96: &Int96,
) -> Result<SchemaRef> {
    let (last, wanted) = (&metadata.head.last_decoded, table.map(Schema::fields));
    if let Some(last) =
        last.lock().as_ref().filter(|last| last.table.as_ref() == wanted && last.int96 == *int96)
    {
        return Ok(Arc::clone(&last.schema));
    }
    let schema = decoded_schema(metadata, metadata.schema()?, table, int96);
    *last.lock() =
        Some(Decoded { table: wanted.cloned(), int96: int96.clone(), schema: Arc::clone(&schema) });
    Ok(schema)
}

/// The same for a file whose own types are those of `stored`.
pub(crate) fn decoded_schema(
    metadata: &FileMetadata,
    stored: &SchemaRef,
    table: Option<&Schema>,
    int96: &Int96,
) -> SchemaRef {
    let mut schema = match table.and_then(|table| fit_fields(stored.fields(), table.fields())) {
        Some(fields) => Arc::new(Schema::new_with_metadata(fields, stored.metadata().clone())),
        None => Arc::clone(stored),
    };
    let file = metadata.head.file();
    let leaves = file.schema_descr();
    if leaves.columns().iter().any(|leaf| leaf.physical_type() == Type::INT96) {
        let mut keys = file.key_value_metadata().into_iter().flatten();
        let is_spark = keys.any(|entry| entry.key.starts_with("org.apache.spark."));
        if let Some(unit) = int96.unit.or(is_spark.then_some(TimeUnit::Microsecond)) {
            let coercer =
                Int96Coercer::new(leaves, &schema, &unit).with_timezone(int96.timezone.clone());
            schema = coercer.coerce().map_or(schema.clone(), Arc::new);
        }
        if let Some(table) = table {
            let mut is_int96 =
                leaves.columns().iter().map(|leaf| leaf.physical_type() == Type::INT96);
            let fields = with_table_units(schema.fields(), Some(table.fields()), &mut is_int96);
            schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
        }
    }
    let coerced = table.and_then(|table| apply_file_schema_type_coercions(table, &schema));
    let schema = coerced.map_or(schema, Arc::new);
    variant::marked(&schema, metadata.head.variants(), table).map_or(schema, Arc::new)
}

/// Gives each INT96 leaf the unit that the table has for it, so that no value is first squeezed
/// into a finer one.
fn with_table_units(
    file: &Fields,
    table: Option<&Fields>,
    is_int96: &mut dyn Iterator<Item = bool>,
) -> Fields {
    fn adjust(
        field: &FieldRef,
        table: Option<&DataType>,
        is_int96: &mut dyn Iterator<Item = bool>,
    ) -> FieldRef {
        use DataType::*;
        let element = table.and_then(element).map(|element| element.data_type());
        let data_type = match (field.data_type(), table) {
            (Struct(own), Some(Struct(table))) => {
                Struct(with_table_units(own, Some(table), is_int96))
            }
            (Struct(own), _) => Struct(with_table_units(own, None, is_int96)),
            (own, _) if let Some(inner) = self::element(own) => {
                with_element(own, adjust(inner, element, is_int96))
            }
            (own, table) => match (is_int96.next(), own, table) {
                (Some(true), Timestamp(_, zone), Some(Timestamp(unit, _))) => {
                    Timestamp(*unit, zone.clone())
                }
                _ => own.clone(),
            },
        };
        Arc::new(Field::clone(field).with_data_type(data_type))
    }
    let types = table.into_iter().flatten().map(|field| (field.name(), field.data_type()));
    let types: HashMap<_, _> = types.collect();
    let in_table = |field: &FieldRef| types.get(field.name()).copied();
    file.iter().map(|field| adjust(field, in_table(field), is_int96)).collect()
}

/// What a list or a map repeats.
pub(crate) fn element(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(inner) | LargeList(inner) | ListView(inner) | LargeListView(inner) => Some(inner),
        FixedSizeList(inner, _) | Map(inner, _) => Some(inner),
        _ => None,
    }
}

pub(crate) fn with_element(data_type: &DataType, inner: FieldRef) -> DataType {
    use DataType::*;
    match data_type {
        LargeList(_) => LargeList(inner),
        ListView(_) => ListView(inner),
        LargeListView(_) => LargeListView(inner),
        FixedSizeList(_, len) => FixedSizeList(inner, *len),
        Map(_, sorted) => Map(inner, *sorted),
        _ => List(inner),
    }
}

/// The same schema with the time zones that its writer was given. Parquet has no seconds, so a writer
/// stores those in a finer unit, and arrow-rs then takes no part of the type that it finds recorded.
pub(super) fn with_stored_zones(schema: Schema, given: impl FnOnce() -> Option<Schema>) -> Schema {
    fn restore(own: &FieldRef, given: &FieldRef) -> FieldRef {
        use DataType::*;
        let data_type = match (own.data_type(), given.data_type()) {
            (Timestamp(unit, Some(_)), Timestamp(_, zone @ Some(_))) => {
                Timestamp(*unit, zone.clone())
            }
            (Struct(own), Struct(given)) => Struct(restore_all(own, given)),
            (own, given) if let Some((a, b)) = element(own).zip(element(given)) => {
                with_element(own, restore(a, b))
            }
            _ => return Arc::clone(own),
        };
        Arc::new(Field::clone(own).with_data_type(data_type))
    }
    fn restore_all(own: &Fields, given: &Fields) -> Fields {
        let pairs = own.iter().zip(given);
        if own.len() == given.len() {
            pairs.map(|(a, b)| restore(a, b)).collect()
        } else {
            own.clone()
        }
    }
    let mut leaves = Vec::new();
    schema.fields().iter().for_each(|field| leaf_types(field.data_type(), &mut leaves));
    let is_utc =
        |leaf: &&DataType| matches!(leaf, DataType::Timestamp(_, Some(zone)) if &**zone == "UTC");
    match leaves.iter().any(is_utc).then(given).flatten() {
        Some(given) => Schema::new_with_metadata(
            restore_all(schema.fields(), given.fields()),
            schema.metadata().clone(),
        ),
        None => schema,
    }
}

/// A file's fields with the `table`'s spelling of their names and its kind of list, or `None` if they
/// have those. DataFusion then finds each one, and can cast it.
fn fit_fields(file: &Fields, table: &Fields) -> Option<Fields> {
    let positions: HashMap<_, _> =
        file.iter().enumerate().map(|(at, own)| (own.name(), at)).collect();
    // By name in lower case: the file's fields that the table does not have as they are spelt.
    let unclaimed = LazyCell::new(|| {
        let claimed: HashSet<_> = table.iter().map(|field| field.name()).collect();
        let others = file.iter().enumerate().filter(|(_, own)| !claimed.contains(own.name()));
        RefCell::new(
            others
                .rev()
                .map(|(at, own)| (own.name().to_lowercase(), at))
                .collect::<HashMap<_, _>>(),
        )
    });
    let mut fitted = None;
    for wanted in table {
        let by_case = || unclaimed.borrow_mut().remove(&wanted.name().to_lowercase());
        if let Some(at) = positions.get(wanted.name()).copied().or_else(by_case)
            && let Some(field) = fit_field(&file[at], wanted)
        {
            fitted.get_or_insert_with(|| file.to_vec())[at] = field;
        }
    }
    fitted.map(Fields::from)
}

/// A [fitted](fit_fields) field with the names that it has as `stored`.
pub(crate) fn with_stored_names(fitted: &FieldRef, stored: &FieldRef) -> FieldRef {
    let data_type = match (fitted.data_type(), stored.data_type()) {
        (DataType::Struct(own), DataType::Struct(stored)) => {
            DataType::Struct(own.iter().zip(stored).map(|(a, b)| with_stored_names(a, b)).collect())
        }
        (own, stored) if let Some((a, b)) = element(own).zip(element(stored)) => {
            with_element(own, with_stored_names(a, b))
        }
        (own, _) => own.clone(),
    };
    Arc::new(Field::clone(fitted).with_name(stored.name()).with_data_type(data_type))
}

fn fit_field(own: &FieldRef, wanted: &FieldRef) -> Option<FieldRef> {
    let data_type = fit_type(own.data_type(), wanted.data_type());
    (data_type.is_some() || own.name() != wanted.name()).then(|| {
        let data_type = data_type.unwrap_or_else(|| own.data_type().clone());
        Arc::new(Field::clone(own).with_name(wanted.name()).with_data_type(data_type))
    })
}

fn fit_type(own: &DataType, wanted: &DataType) -> Option<DataType> {
    use DataType::*;
    if let (Struct(own), Struct(wanted)) = (own, wanted) {
        return fit_fields(own, wanted).map(Struct);
    }
    let (inner, wanted_inner) = element(own).zip(element(wanted))?;
    let fitted = fit_type(inner.data_type(), wanted_inner.data_type());
    let fitted = fitted.map(|data_type| Arc::new(Field::clone(inner).with_data_type(data_type)));
    match (own, wanted) {
        (List(_) | FixedSizeList(..) | ListView(_) | LargeListView(_), LargeList(_)) => {
            Some(LargeList(fitted.unwrap_or_else(|| Arc::clone(inner))))
        }
        (LargeList(_), List(_)) => Some(List(fitted.unwrap_or_else(|| Arc::clone(inner)))),
        _ => Some(with_element(own, fitted?)),
    }
}

/// Whether a cast from `file` to `table` keeps every value and their order.
pub(crate) fn widens(file: &DataType, table: &DataType) -> bool {
    let table = match table {
        DataType::Dictionary(_, values) => values,
        other => other,
    };
    wider(table, file).is_some_and(|both| both == *table)
}

/// A type that holds every value of both, for the pairs in which `a` comes first.
pub(crate) fn wider(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let width = |data_type: &DataType| data_type.primitive_width().unwrap_or(0);
    let digits = |data_type: &DataType| match *data_type {
        Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s) => {
            Some((i16::from(p) - i16::from(s), i16::from(s)))
        }
        _ if data_type.is_integer() => Some(([3, 5, 10, 20][width(data_type).ilog2() as usize], 0)),
        _ => None,
    };
    let same_family = |test: fn(&DataType) -> bool| test(a) && test(b) && width(a) >= width(b);
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (_, Null) => a.clone(),
        (Dictionary(_, values), _) => wider(values, b).or_else(|| wider(b, values))?,
        _ if same_family(DataType::is_signed_integer)
            || same_family(DataType::is_unsigned_integer)
            || same_family(DataType::is_floating) =>
        {
            a.clone()
        }
        (_, UInt8 | UInt16 | UInt32) if a.is_signed_integer() => match width(a).max(2 * width(b)) {
            2 => Int16,
            4 => Int32,
            _ => Int64,
        },
        (Float32 | Float64, _) if b.is_integer() && width(b) <= 4 => Float64,
        (Utf8View | LargeUtf8, Utf8 | LargeUtf8) => a.clone(),
        (BinaryView | LargeBinary, Binary | LargeBinary) => a.clone(),
        (Binary | BinaryView | LargeBinary, Utf8 | Utf8View | LargeUtf8) => a.clone(),
        (Date64, Date32) | (Time64(_), Time32(_)) => a.clone(),
        (Time32(x), Time32(y)) | (Time64(x), Time64(y)) | (Duration(x), Duration(y)) if x > y => {
            a.clone()
        }
        // A zone only labels an instant, but a local time is not an instant.
        (Timestamp(x, from), Timestamp(y, to)) if x >= y && from.is_some() == to.is_some() => {
            a.clone()
        }
        _ => {
            let ((a_whole, a_scale), (b_whole, b_scale)) = (digits(a)?, digits(b)?);
            let scale = a_scale.max(b_scale);
            match a_whole.max(b_whole) + scale {
                _ if a.is_integer() && b.is_integer() && *a != UInt64 => return None,
                _ if *a == UInt64 && b.is_unsigned_integer() => UInt64,
                precision @ ..=38 => Decimal128(precision as u8, scale as i8),
                precision @ ..=76 => Decimal256(precision as u8, scale as i8),
                _ => return None,
            }
        }
    })
}

/// Appends the type of each leaf of `data_type`.
pub(crate) fn leaf_types<'a>(data_type: &'a DataType, types: &mut Vec<&'a DataType>) {
    match (data_type, element(data_type)) {
        (DataType::Struct(fields), _) => {
            fields.iter().for_each(|field| leaf_types(field.data_type(), types))
        }
        (_, Some(inner)) => leaf_types(inner.data_type(), types),
        _ => types.push(data_type),
    }
}

/// Applies the settings that choose between the types of strings and binary.
pub(crate) fn with_string_types(mut schema: Schema, settings: &ParquetOptions) -> Schema {
    if settings.binary_as_string {
        schema = transform_binary_to_string(&schema);
    }
    if settings.schema_force_view_types {
        schema = transform_schema_to_view(&schema);
    }
    schema
}
