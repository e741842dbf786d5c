//! Builds `xtask/emulator`, which emulates NVIDIA's libraries and runs kernels on the CPU.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::Result;
use crate::cargo::{create_command, run_command, workspace_root};

const NVRTC_WHEEL: &str = "nvidia-cuda-nvrtc==13.0.88";
/// The other file names of the emulator's `libcuda.so`.
const LIBRARY_NAMES: &str = "libcublas.so.13 libcublasLt.so.13 libcudnn.so.9 libcufft.so.12 libcusolver.so.12 libnccl.so.2 libnvrtc.so.13";

pub(crate) struct Emulator {
    pub(crate) directory: PathBuf,
    /// The directory of NVIDIA's own NVRTC.
    nvrtc_directory: PathBuf,
}

impl Emulator {
    /// Builds the emulator from scratch, so that no kernel comes from an earlier run.
    pub(crate) fn build() -> Result<Self> {
        let source_directory = workspace_root().join("xtask/emulator");
        let directory = workspace_root().join("target/cuda/emulator");
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(directory.join("modules"))?;
        let flags = "-std=c++20 -O2 -fno-strict-aliasing -U_FORTIFY_SOURCE -Wall -Wextra -Werror -shared -fPIC -Wl,-z,nodelete";
        let mut compiler = create_command("g++", flags);
        for entry in fs::read_dir(&source_directory)? {
            compiler
                .args(Some(entry?.path()).filter(|path| path.extension() == Some("cpp".as_ref())));
        }
        run_command(compiler.arg("-o").arg(directory.join("libcuda.so")))?;
        for name in LIBRARY_NAMES.split(' ') {
            fs::hard_link(directory.join("libcuda.so"), directory.join(name))?;
        }
        for header in ["kernel.h", "launch.h", "ptx.h"] {
            fs::copy(source_directory.join(header), directory.join(header))?;
        }
        let wheel = directory.with_file_name(NVRTC_WHEEL);
        if !wheel.exists() {
            let install = "-m pip install --quiet --disable-pip-version-check --target";
            run_command(create_command("python3", install).arg(&wheel).arg(NVRTC_WHEEL))?;
        }
        Ok(Self { directory, nvrtc_directory: wheel.join("nvidia/cu13/lib") })
    }

    /// Makes `command` use the emulator, which also compiles each kernel with NVIDIA's NVRTC.
    pub(crate) fn configure_command<'a>(
        &self,
        command: &'a mut Command,
    ) -> Result<&'a mut Command> {
        Ok(command
            .env("LD_LIBRARY_PATH", env::join_paths([&self.directory, &self.nvrtc_directory])?)
            .env("EMULATOR_NVRTC", self.nvrtc_directory.join("libnvrtc.so.13"))
            .env("TENSOR_CACHE", self.directory.join("cache")))
    }
}
