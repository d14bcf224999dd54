//! Compiles the shim that `cepctl run` carries. Cargo cannot yet make one target depend on another's
//! shared library, so this calls `rustc` itself.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// They share the error numbers and flags that the shim spells out.
const ARCHITECTURES: [&str; 8] =
    ["x86_64", "x86", "aarch64", "arm", "riscv64", "powerpc64", "s390x", "loongarch64"];

fn main() {
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::rerun-if-changed=src/abi.rs");
    println!("cargo::rerun-if-changed=src/abi");
    let variable = |name| env::var(name).unwrap_or_default();
    let shim = PathBuf::from(variable("OUT_DIR")).join("shim.so");
    if variable("CARGO_CFG_TARGET_ENV") != "gnu"
        || !ARCHITECTURES.contains(&&*variable("CARGO_CFG_TARGET_ARCH"))
    {
        // `cepctl run` then says that it has none.
        return fs::write(shim, []).expect("cannot write to OUT_DIR");
    }
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["shim/lib.rs", "--edition=2024", "--crate-type=cdylib", "--crate-name=shim"]);
    rustc.args(["-Copt-level=2", "-Clto", "-Cstrip=symbols", "--target", &variable("TARGET")]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.arg("-o").arg(shim).status().expect("cannot run rustc");
    assert!(status.success(), "the shim did not compile");
}
