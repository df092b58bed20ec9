//! The integration tests, in one binary because each takes long to link.

mod emulator;
mod gpu_codecs;
