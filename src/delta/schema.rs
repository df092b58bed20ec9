//! A Delta table's columns as Arrow fields that say how to find them in a file.

use arrow::datatypes::{DataType, Field};
use delta_kernel::engine::arrow_conversion::TryFromKernel;
use delta_kernel::schema::{DataType as DeltaType, PrimitiveType, StructField};
use delta_kernel::table_features::ColumnMappingMode;
use delta_kernel::{KernelError, KernelResult};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::STORED_NAMES_KEY;
use crate::variant::as_variant;

/// A column that files have, or a field of a struct.
pub(super) fn stored_field(field: &StructField, mode: ColumnMappingMode) -> KernelResult<Field> {
    let mut own = plain_field(&field.name, field.data_type(), mode)?;
    if mode != ColumnMappingMode::None {
        own.metadata_mut().insert(STORED_NAMES_KEY, field.physical_name(mode));
    }
    if let Some(id) = field.column_mapping_id().filter(|_| mode == ColumnMappingMode::Id) {
        own.metadata_mut().insert(PARQUET_FIELD_ID_META_KEY, id.to_string());
    }
    Ok(own)
}

/// It is nullable whatever the log says, since Spark stores even a required field as optional.
pub(super) fn plain_field(
    name: &str,
    data_type: &DeltaType,
    mode: ColumnMappingMode,
) -> KernelResult<Field> {
    Ok(match data_type {
        // The kernel would give them as bare integers.
        DeltaType::Primitive(PrimitiveType::IntervalYearMonth | PrimitiveType::IntervalDayTime) => {
            return Err(KernelError::unsupported(format!("{name} is an interval")));
        }
        DeltaType::Primitive(_) => Field::new(name, DataType::try_from_kernel(data_type)?, true),
        DeltaType::Struct(inner) => {
            let fields = inner.fields().map(|field| stored_field(field, mode));
            Field::new_struct(name, fields.collect::<KernelResult<Vec<_>>>()?, true)
        }
        DeltaType::Array(list) => {
            Field::new_list(name, plain_field("element", list.element_type(), mode)?, true)
        }
        DeltaType::Map(map) => {
            let key = plain_field("key", map.key_type(), mode)?.with_nullable(false);
            let value = plain_field("value", map.value_type(), mode)?;
            Field::new_map(name, "key_value", key, value, false, true)
        }
        DeltaType::Variant(_) => as_variant(Field::new(name, DataType::Null, true)),
    })
}
