//! Damage that would make arrow-rs hang, abort or misread, refused before it sees the page.

use bytes::{Buf, Bytes};
use parquet::schema::types::ColumnDescriptor;

use crate::decode::thrift::Compact;
use crate::decode::{Conversion, Encoding, Fault, Page, PageKind};

/// A page's payload after its levels.
fn values(page: &Page, leaf: &ColumnDescriptor) -> Result<Bytes, Fault> {
    let payload = page.decompress(usize::MAX)?;
    let mut input = Compact(&payload);
    if let PageKind::V1 { rle_repetition, rle_definition } = page.header.kind {
        let levels =
            [(leaf.max_rep_level(), rle_repetition), (leaf.max_def_level(), rle_definition)];
        for (max_level, is_rle) in levels.into_iter().filter(|&(max_level, _)| max_level > 0) {
            let len = match is_rle {
                true => input.take(4)?.get_u32_le() as usize,
                false => {
                    (page.header.values as usize * (max_level.ilog2() as usize + 1)).div_ceil(8)
                }
            };
            input.take(len)?;
        }
    }
    Ok(payload.slice_ref(input.0))
}

/// Fails if a data page has fewer repetition levels than it claims values. arrow-rs never returns
/// from skipping the rows of such a page.
pub fn check_repetition(page: &Page, leaf: &ColumnDescriptor) -> Result<(), Fault> {
    let Some(width) = leaf.max_rep_level().checked_ilog2().map(|log| log as usize + 1) else {
        return Ok(());
    };
    let mut payload;
    let mut runs = Compact(match page.header.kind {
        PageKind::V2 { repetition_len, .. } => &page.levels()[..repetition_len as usize],
        PageKind::V1 { rle_repetition: true, .. } => {
            payload = page.decompress(4)?;
            let len = Compact(&payload).take(4)?.get_u32_le() as usize;
            // A codec that cannot stop early has already given the whole page.
            if payload.len() < 4 + len {
                payload = page.decompress(4 + len)?;
            }
            payload.get(4..4 + len).ok_or(Fault::TRUNCATED)?
        }
        _ => return Ok(()),
    });
    let mut left = page.header.values as usize;
    while left > 0 {
        // A header of zero is padding, which ends the runs.
        let header = Some(runs.varint()? as usize).filter(|&header| header > 0);
        let header = header.ok_or(Fault::TRUNCATED)?;
        let is_packed = header & 1 == 1;
        let count = left.min((header / 2).saturating_mul(if is_packed { 8 } else { 1 }));
        runs.take(if is_packed { count * width } else { width }.div_ceil(8))?;
        left -= count;
    }
    Ok(())
}

/// Fails if a page holds an INT96 value that arrow-rs would silently wrap.
pub fn check_int96(page: &Page, leaf: &ColumnDescriptor, nanos_per_unit: i64) -> Result<(), Fault> {
    if page.header.encoding != Encoding::Plain {
        return Ok(());
    }
    let fits = |stored| Conversion::int96(stored, nanos_per_unit).is_some();
    values(page, leaf)?.as_chunks().0.iter().all(fits).then_some(()).ok_or(Fault::INT96_OVERFLOW)
}

/// Fails if a `DELTA` page of byte arrays claims more lengths than it has values. arrow-rs makes
/// room for them all, and aborts the process if it cannot.
pub fn check_lengths(page: &Page, leaf: &ColumnDescriptor) -> Result<(), Fault> {
    const DAMAGED: Fault = Fault("DELTA encoding is damaged");
    let streams = match page.header.encoding {
        Encoding::DeltaLengthByteArray => 1,
        Encoding::DeltaByteArray => 2,
        _ => return Ok(()),
    };
    let values = values(page, leaf)?;
    let mut input = Compact(&values);
    for later in (0..streams).rev().filter(|_| !values.is_empty()) {
        let (block, miniblocks, count) = (input.varint()?, input.varint()?, input.varint()?);
        let per_miniblock = block.checked_div(miniblocks).filter(|len| (1..1 << 32).contains(len));
        let per_miniblock = per_miniblock.filter(|_| count <= page.header.values.into());
        let per_miniblock = per_miniblock.ok_or(DAMAGED)? as usize;
        input.signed()?;
        // The suffixes' lengths start where the prefixes' end.
        let mut left = if later > 0 { (count as usize).saturating_sub(1) } else { 0 };
        while left > 0 {
            input.signed()?;
            for &width in input.take(miniblocks as usize)? {
                input.take(if left > 0 { per_miniblock * usize::from(width) / 8 } else { 0 })?;
                left = left.saturating_sub(per_miniblock);
            }
        }
    }
    Ok(())
}
