//! Loads the CUDA toolkit's shared libraries, in a major version that the driver supports.
//!
//! cudarc's own loader takes the newest version that is installed, which an older driver rejects.

use std::env::consts::OS;
use std::ffi::c_int;

use libloading::Library;

use crate::{Error, Result};

/// The major CUDA versions whose library interfaces are declared here, newest first.
const MAJOR_VERSIONS: [c_int; 2] = [13, 12];

/// Declares a struct with one function pointer for each listed function of a library. A function
/// returns the library's status, unless it has a return type.
macro_rules! declare_library {
    (@first $first:ty $(, $second:ty)?) => { $first };
    ($name:ident($stem:literal) -> $status:ty {
        $($function:ident($($argument:ty),* $(,)?) $(-> $result:ty)?;)*
    }) => {
        #[derive(Debug)]
        #[allow(non_snake_case, reason = "the fields have the library's names")]
        pub(super) struct $name {
            $($function: unsafe extern "C" fn($($argument),*)
                -> declare_library!(@first $($result,)? $status),)*
        }

        impl $name {
            /// Loads the library on first use. `driver_version` is, for example, 12030 for 12.3.
            fn get_or_load(driver_version: std::ffi::c_int) -> $crate::Result<&'static Self> {
                static LOADED: std::sync::OnceLock<$name> = std::sync::OnceLock::new();
                if let Some(functions) = LOADED.get() {
                    return Ok(functions);
                }
                let library =
                    $crate::backend::cuda::driver::library::open_library($stem, driver_version)?;
                let functions = Self {$(
                    // SAFETY: the declaration matches the library's header in every supported
                    // version, and the library is never unloaded.
                    $function: *unsafe { library.get(stringify!($function)) }
                        .map_err(|error| $crate::Error::Device(format!("{}: {error}", $stem)))?,
                )*};
                Ok(LOADED.get_or_init(|| functions))
            }
        }
    };
}
pub(super) use declare_library;

/// Opens the library `stem` for the lifetime of the process.
pub(super) fn open_library(stem: &str, driver_version: c_int) -> Result<&'static Library> {
    let file_names = list_library_file_names(stem, driver_version, OS);
    // SAFETY: loading runs only the initializers of NVIDIA's library.
    let library = file_names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
    library.map(|library| &*Box::leak(Box::new(library))).ok_or_else(|| {
        Error::Device(format!(
            "the library {stem} was not found: install {} from NVIDIA's packages or Python wheels, \
             and add its directory to the library search path",
            file_names.join(" or ")
        ))
    })
}

/// Returns the file names of the versions of `stem` that the driver supports, newest first.
fn list_library_file_names(stem: &str, driver_version: c_int, os: &str) -> Vec<String> {
    let supported = MAJOR_VERSIONS.into_iter().filter(|&major| major <= driver_version / 1000);
    let file_name = |major| match (os, stem) {
        ("windows", "nvrtc") => format!("nvrtc64_{major}0_0.dll"),
        ("windows", _) => format!("{stem}64_{major}.dll"),
        _ => format!("lib{stem}.so.{major}"),
    };
    let mut file_names: Vec<_> =
        supported.map(|major| get_abi_version(stem, major)).map(file_name).collect();
    file_names.dedup();
    file_names
}

/// Returns the version in the file name of the library `stem` for a major version of CUDA.
fn get_abi_version(stem: &str, cuda_major: c_int) -> c_int {
    match stem {
        "cudnn" => 9,
        "nccl" => 2,
        "cufft" | "cusolver" => cuda_major - 1,
        _ => cuda_major,
    }
}

#[cfg(test)]
mod tests {
    use super::list_library_file_names;

    #[test]
    fn libraries_newer_than_the_driver_are_skipped() {
        assert_eq!(list_library_file_names("cublasLt", 12_080, "linux"), ["libcublasLt.so.12"]);
        assert_eq!(
            list_library_file_names("nvrtc", 13_000, "linux"),
            ["libnvrtc.so.13", "libnvrtc.so.12"]
        );
    }

    #[test]
    fn libraries_have_their_own_abi_versions() {
        assert_eq!(list_library_file_names("cudnn", 13_000, "linux"), ["libcudnn.so.9"]);
        assert_eq!(list_library_file_names("cufft", 12_080, "linux"), ["libcufft.so.11"]);
    }

    #[test]
    fn windows_libraries_have_nvidia_file_names() {
        let expected = ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"];
        assert_eq!(list_library_file_names("nvrtc", 13_010, "windows"), expected);
        assert_eq!(list_library_file_names("cublasLt", 12_030, "windows"), ["cublasLt64_12.dll"]);
    }
}
