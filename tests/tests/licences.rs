//! Every dependency can be used under a permissive licence.

use std::process::Command;

const ALLOWED: [&str; 8] =
    ["MIT", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "Zlib", "Unicode-3.0", "0BSD"];

fn is_allowed(expression: &str) -> bool {
    let parsed = spdx::Expression::parse_mode(expression, spdx::ParseMode::LAX);
    parsed.is_ok_and(|parsed| {
        parsed.evaluate(|term| term.license.id().is_some_and(|id| ALLOWED.contains(&id.name)))
    })
}

#[test]
fn every_dependency_of_the_published_crates_is_permissive() {
    let arguments = "tree --locked --all-features -p rdma-cep -p cepctl --edges normal,build --prefix none --format {p}|{l}|";
    let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    assert!(tree.contains("zerocopy"), "{}", String::from_utf8_lossy(&output.stderr));
    let refused: Vec<_> = tree
        .lines()
        .filter(|line| line.split('|').nth(1).is_some_and(|licence| !is_allowed(licence)))
        .collect();
    assert_eq!(refused, [""; 0]);
    assert!(!is_allowed("GPL-2.0-only") && !is_allowed("MIT AND GPL-3.0-only") && !is_allowed(""));
}
