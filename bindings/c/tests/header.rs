//! The header is what the source gives.

use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write("include/rdma_cep.h", &header).unwrap();
    }
    let is_current = fs::read("include/rdma_cep.h").unwrap() == header;
    assert!(is_current, "run `UPDATE_HEADER=1 cargo test -p rdma-cep-c`");
}

#[test]
fn the_header_has_the_crates_version() {
    let numbers = env!("CARGO_PKG_VERSION").split('.').map(|it| it.parse::<u32>().unwrap());
    let line = format!("#define RCEP_VERSION {}\n", numbers.fold(0, |sum, it| 100 * sum + it));
    assert!(fs::read_to_string("include/rdma_cep.h").unwrap().contains(&line), "{line}");
}
