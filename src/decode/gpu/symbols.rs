//! The driver's entry points.
//!
//! cudarc declares them too, but with a Rust enum as their result. A driver newer than cudarc can
//! return a code that the enum lacks, which would be undefined behaviour. Here a code is a number.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys;

use crate::{Error, Result};

/// A `CUresult`.
pub type Code = c_uint;
pub const SUCCESS: Code = 0;
pub const OUT_OF_MEMORY: Code = 2;

/// A context, module, function, stream or event. The driver's own are pointers.
pub type Handle = usize;

macro_rules! symbols {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// Each has the signature that `cuda.h` gives it.
        #[derive(Debug)]
        #[expect(non_snake_case, reason = "these are the driver's names")]
        pub struct Symbols {
            $(pub $name: unsafe extern "system" fn($($parameter),*) -> Code,)*
        }

        impl Symbols {
            /// Loads the driver's library, and looks them all up.
            pub fn load() -> Result<Self> {
                // SAFETY: loading the driver runs only its own initialisers.
                if !unsafe { sys::is_culib_present() } {
                    let cause = "no NVIDIA driver: libcuda.so is not on the library path";
                    return Err(Error::Device(cause.into()));
                }
                let lacks = |name| Error::Device(format!("the NVIDIA driver lacks {name}"));
                Ok(Self {$(
                    // SAFETY: the library is present and never unloaded, and the field has the
                    // symbol's signature.
                    $name: *unsafe { sys::culib().get(stringify!($name).as_bytes()) }
                        .map_err(|_| lacks(stringify!($name)))?,
                )*})
            }
        }
    };
}

symbols! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(Code, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, sys::CUdevice_attribute, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxSynchronize();
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    cuMemcpyDtoH_v2(*mut c_void, u64, usize);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    );
}
