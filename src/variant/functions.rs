//! The SQL functions `variant_get` and `variant_to_json`.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef};
use arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, internal_err, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use parquet_variant_compute::variant_to_json;

use super::Reach;
use crate::error::guarded;

/// Adds those of the functions whose names a session does not have.
pub(crate) fn add_functions(state: &mut SessionState) {
    let signature = || Signature::variadic_any(Volatility::Immutable);
    let json = VariantToJson(Signature::any(1, Volatility::Immutable));
    for function in [ScalarUDF::from(VariantGet(signature())), json.into()] {
        if state.udf(function.name()).is_err() {
            state.register_udf(function.into()).expect("a session takes any function");
        }
    }
}

/// Applies `work` to the first argument. Its bytes come from a file, and may be damaged.
fn on_variants(
    call: &ScalarFunctionArgs,
    work: impl FnOnce(&ArrayRef) -> Result<ArrayRef, ArrowError>,
) -> Result<ColumnarValue> {
    let variants = call.args[0].to_array(call.number_rows)?;
    let values = guarded(|| work(&variants))
        .map_err(|cause| exec_datafusion_err!("not a valid variant: {cause}"))?;
    Ok(ColumnarValue::Array(values))
}

/// `variant_get(variant, 'a.b[0]')` is a variant, and `variant_get(variant, 'a.b[0]', 'Int64')` has that type.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct VariantGet(Signature);

impl VariantGet {
    /// What the arguments after the first ask for. Each is given if it is a constant.
    pub fn reach<'a>(constants: impl Iterator<Item = Option<&'a ScalarValue>>) -> Result<Reach> {
        match Vec::from_iter(constants.map(|own| own?.try_as_str()?))[..] {
            [Some(path)] => Ok(Reach::try_new(path, None)?),
            [Some(path), Some(as_type)] => Ok(Reach::try_new(path, Some(as_type))?),
            _ => plan_err!(
                "variant_get takes a variant, a path such as 'a.b[0]', and perhaps a type such as 'Int64'"
            ),
        }
    }
}

impl ScalarUDFImpl for VariantGet {
    fn name(&self) -> &str {
        "variant_get"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of variant_get depends on its constants")
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(Arc::new(
            Self::reach(call.scalar_arguments.iter().skip(1).copied())?.result_field(self.name()),
        ))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let constants = call.args[1..]
            .iter()
            .map(|own| if let ColumnarValue::Scalar(own) = own { Some(own) } else { None });
        let reach = Self::reach(constants)?;
        on_variants(&call, |variants| reach.get(variants))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct VariantToJson(Signature);

impl ScalarUDFImpl for VariantToJson {
    fn name(&self) -> &str {
        "variant_to_json"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        on_variants(&call, |variants| Ok(Arc::new(variant_to_json(&super::unshred(variants)?)?)))
    }
}
