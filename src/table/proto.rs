//! x
/// x
pub struct HybridScanCodec;
